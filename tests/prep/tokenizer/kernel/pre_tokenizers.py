"""Pre-tokenizers of published models that have no split rule, and one of each remaining kind of step."""

from prep.tokenizer.pipeline import PATTERNS


def step(pattern, behavior="Isolated", *, invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def _bytes(*, regex=False, prefix=False):
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": regex}


def _metaspace(scheme):
    return {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": True}


_UPPER, _LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI = (
    rf"[\p{{Han}}]+|{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}|{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK_CODER = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"]

BYTE_LEVEL = {
    "kimi": [step(KIMI), _bytes()],
    "command a": [step(r"\d{1,3}(?=(?:\d{3})*\b)"), step(PATTERNS["o200k"][0]), _bytes()],
    "deepseek coder": [*map(step, _DEEPSEEK_CODER), {"type": "Digits", "individual_digits": True}, _bytes()],
    "falcon": [
        {"type": "Punctuation", "behavior": "Contiguous"},
        _bytes(regex=True),
        {"type": "Digits", "individual_digits": False},
        step("[0-9][0-9][0-9]"),
    ],
    "bloom": [step(" ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"), _bytes()],
    "superbpe": [step(r"\p{N}+"), step(r"(?=(\d{3})+(?!\d))"), _bytes()],
    "clip": [
        step(r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+", "Removed", invert=True),
        _bytes(regex=True),
    ],
    "cl100k as tiktoken writes it": [step(PATTERNS["cl100k"][0]), _bytes()],
    "a prefix for each piece": [
        step(r"\s+$"),
        {"type": "CharDelimiterSplit", "delimiter": "/"},
        _bytes(prefix=True),
    ],
}
BY_CHARACTER = {
    "gpt1": [{"type": "BertPreTokenizer"}],
    "whitespace": [{"type": "Whitespace"}],
    "nllb": [_metaspace("always")],
    "metaspace after a split": [{"type": "WhitespaceSplit"}, _metaspace("always")],
    "metaspace with no prefix": [_metaspace("never")],
}
PRE_TOKENIZERS = BYTE_LEVEL | BY_CHARACTER
