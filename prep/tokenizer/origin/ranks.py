"""Vocabularies that tiktoken runs: its own rank files, and Mistral's `tekken.json`.

A rank file lists only tokens. The pattern that splits text into words, and the special tokens, are in its
owner's code. So only published files are read, and they are known by their hash.
"""

import base64
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from prep.errors import UserError
from prep.tokenizer.origin.conversion import TiktokenEncoding
from prep.tokenizer.origin.tokenizer_json import Json, read_bytes
from prep.tokenizer.pipeline import PATTERNS
from prep.tokenizer.reference import as_user_error

RANK_FILE_START = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
TEKKEN_PATTERN = PATTERNS["tekken"][0]
# Early tekken.json files do not list their special tokens. These are the first, from id 0 on.
EARLY_TEKKEN_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def _marked(reserved: range = range(0), **ids: int) -> dict[str, int]:
    """Write each name as `<|name|>`, and give a name to each other reserved id."""
    names = {id_: f"reserved_{id_}" for id_ in reserved} | {id_: name for name, id_ in ids.items()}
    return {f"<|{name}|>": id_ for id_, name in names.items()}


_CL100K = _marked(
    endoftext=100257, fim_prefix=100258, fim_middle=100259, fim_suffix=100260, endofprompt=100276
)
_LLAMA3 = _marked(
    range(128000, 128256),
    begin_of_text=128000,
    end_of_text=128001,
    start_header_id=128006,
    end_header_id=128007,
    eom_id=128008,
    eot_id=128009,
    python_tag=128010,
)
_LLAMA4 = _marked(
    range(200000, 202048),
    begin_of_text=200000,
    end_of_text=200001,
    header_start=200005,
    header_end=200006,
    eom=200007,
    eot=200008,
)
PUBLISHED: Mapping[str, tuple[str, str, Mapping[str, int]]] = {
    "306cd27f03c1a714": ("r50k_base", PATTERNS["gpt2"][1], _marked(endoftext=50256)),
    "94b5ca7dff4d0076": ("p50k_base", PATTERNS["gpt2"][1], _marked(endoftext=50256)),
    "223921b76ee99bde": ("cl100k_base", PATTERNS["cl100k"][0], _CL100K),
    "446a9538cb6c348e": ("o200k_base", PATTERNS["o200k"][0], _marked(endoftext=199999, endofprompt=200018)),
    "82e9d31979e92ab9": ("Llama 3", PATTERNS["llama3"][0], _LLAMA3),
    "d0bdbaf59b0762c8": ("Llama 4", PATTERNS["o200k"][0], _LLAMA4),
}
"""By the start of a rank file's sha256: its name, its pattern and its special tokens."""


def from_rank_file(path: Path) -> TiktokenEncoding:
    data = read_bytes(path).replace(b"\r\n", b"\n").strip() + b"\n"
    known = PUBLISHED.get(hashlib.sha256(data).hexdigest()[:16])
    if not known:
        raise UserError(
            f"tokenizer.name: {path} is a tiktoken rank file, which does not state the pattern that splits "
            f"text into words. The pattern is known only for {', '.join(n for n, *_ in PUBLISHED.values())}, "
            "and this is none of their files. Name the model's tokenizer.json, or make one from your "
            "tiktoken.Encoding with transformers.integrations.tiktoken.convert_tiktoken_to_fast."
        )
    name, pattern, special_tokens = known
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, data.splitlines())}
    return TiktokenEncoding(name, pattern, ranks, special_tokens)


def is_tekken(content: Json) -> bool:
    return isinstance(content.get("config"), dict) and isinstance(content.get("vocab"), list)


def from_tekken(content: Json, path: Path) -> TiktokenEncoding:
    """The special tokens come first, so an id is a rank plus their number. Late ranks are not used."""
    import tiktoken

    with as_user_error(
        f"tokenizer.name: {path} is Mistral's tekken.json, but a field is missing or wrong",
        "Download it again, or name the model's tokenizer.json.",
    ):
        config = content["config"]
        reserved, size = config["default_num_special_tokens"], config["default_vocab_size"]
        used = content["vocab"][: size - reserved]
        ranks = {base64.b64decode(token["token_bytes"]): reserved + token["rank"] for token in used}
        if list(ranks.values()) != list(range(reserved, size)):
            raise ValueError(f"it does not list {size - reserved:,} different tokens in order")
        listed = {token["rank"]: token["token_str"] for token in content.get("special_tokens") or ()}
        names = listed or dict(enumerate(EARLY_TEKKEN_TOKENS))
        special_tokens = {names.get(id_, f"<SPECIAL_{id_}>"): id_ for id_ in range(reserved)}
        tiktoken.Encoding("", pat_str=config["pattern"], mergeable_ranks={b"a": 0}, special_tokens={})
    return TiktokenEncoding("tekken", config["pattern"], ranks, special_tokens)
