"""The names of an output's files that its writers and its readers share. A trainer imports this too."""

CANONICAL_MASK = "canonical_mask.npy"
SAVED_TOKENIZER = "tokenizer/tokenizer.json"
INDEX_PREFIX = "index/documents-"
INDEX_NAMES = rf"{INDEX_PREFIX}\d+\.parquet"


def index_name(number: int, shards: int) -> str:
    """Shards are numbered from validation's first to train's last."""
    return f"{INDEX_PREFIX}{number:0{max(3, len(str(shards - 1)))}}.parquet"
