"""The fixed names of the files in an output folder. The recipe names the shards."""

CLAIM = ".shardmill-claim.json"
MANIFEST = "manifest.json"
RUN = "run.json"
REPORT = "report.html"
SKIPPED = "skipped.jsonl"
CONTAMINATION = "contamination.json"
UNIGRAM_COUNTS = "unigram_counts.npy"
CANONICAL_MASK = "canonical_mask.npy"
SAVED_TOKENIZER = "tokenizer/tokenizer.json"
TRAINED_TOKENIZER = "tokenizer.json"
"""A job that only trains a tokenizer has its files at the top, where other programs look for them."""
SAVED_SENTENCEPIECE = "tokenizer/tokenizer.model"
INDEX_PREFIX = "index/documents-"
INDEX_NAMES = rf"{INDEX_PREFIX}\d+\.parquet"
DROPPED = "dropped"
DROPPED_NAMES = rf"{DROPPED}/records-\d+\.parquet"
COPY_NAMES = r"data-[0-9a-f]{32}\.arrow"
"""In the index and the manifest, these stand for data that was given in Python."""


def copy_name(sha256: str) -> str:
    return f"data-{sha256[:32]}.arrow"


def index_name(number: int, shards: int) -> str:
    """Shards are numbered from validation's first to train's last."""
    return _numbered(INDEX_PREFIX, number, shards)


def dropped_name(number: int, files: int) -> str:
    return _numbered(f"{DROPPED}/records-", number, files)


def _numbered(prefix: str, number: int, count: int) -> str:
    return f"{prefix}{number:0{max(3, len(str(count - 1)))}}.parquet"
