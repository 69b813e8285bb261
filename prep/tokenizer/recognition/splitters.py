"""From a pre-tokenizer to the kernel's split rule, and the runs of text that get a leading space."""

from prep.tokenizer.pipeline import (
    DEEPSEEK_PATTERNS,
    METASPACE,
    RULE_OF_PATTERN,
    AddedToken,
    Prefix,
    Step,
    Unrecognised,
    names,
    require,
)

_PREFIX_OF_SCHEME: dict[str, Prefix] = {"never": "none", "always": "if_missing", "first": "first_if_missing"}


def rule_of(pattern: str) -> str:
    require(pattern in RULE_OF_PATTERN, f"It splits text by a pattern that has no rule: {pattern}.")
    return RULE_OF_PATTERN[pattern]


def byte_level_split(splitters: list[Step]) -> tuple[str, Prefix]:
    *before, byte_level = splitters
    match before, byte_level.get("use_regex", True), byte_level["add_prefix_space"]:
        case [], True, prefixed:
            return "gpt2", "if_missing" if prefixed else "none"
        case [{"type": "Digits", "individual_digits": True}], True, False:
            return "starcoder", "none"
        case [_, _, _], False, False if before == [_isolating(each) for each in DEEPSEEK_PATTERNS]:
            return "deepseek", "none"
        case [{"type": "Split", "pattern": {"Regex": pattern}} as split], False, False:
            # Every known pattern matches all of a text, so keeping only the matches equals isolating them.
            if (split["behavior"], split["invert"]) in [("Isolated", False), ("Removed", True)]:
                require("++" not in pattern, "It splits by tiktoken's pattern, which tokenizers misreads.")
                return rule_of(pattern), "none"
    raise Unrecognised(f"It splits text with {names(splitters)}, in a way that has no rule.")


def _isolating(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def sentencepiece_prefix(
    normalizers: list[Step], splitters: list[Step], added: tuple[AddedToken, ...]
) -> tuple[list[Step], Prefix]:
    """Also return the normalizer's steps, without the last ones that write METASPACE: the rule does that."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
    prepend = {"type": "Prepend", "prepend": METASPACE}
    # Gemma's splitter looks for spaces after all have been replaced, so it does nothing.
    idle = all(step["type"] == "Split" and step["pattern"] == {"String": " "} for step in splitters)
    if normalizers[-1:] == [replace] and idle and not any(s["invert"] for s in splitters):
        strips = any(each.normalized and (each.single_word or each.lstrip or each.rstrip) for each in added)
        require(not strips, "An added token looks for white space after it has been replaced.")
        return (normalizers[:-2], "always") if normalizers[-2:-1] == [prepend] else (normalizers[:-1], "none")
    match splitters:
        case [{"type": "Metaspace", "replacement": "\u2581", "split": False} as metaspace]:
            if "add_prefix_space" not in metaspace:
                return normalizers, _PREFIX_OF_SCHEME[metaspace["prepend_scheme"]]
    raise Unrecognised(f"It normalizes with {names(normalizers)} and splits with {names(splitters)}.")


def unigram_split(splitters: list[Step]) -> tuple[str, Prefix]:
    match splitters:
        case [*before, {"type": "Metaspace", "replacement": "\u2581"} as metaspace]:
            # Early files have `add_prefix_space` instead. The library refuses one in which the two disagree.
            scheme = metaspace.get("prepend_scheme", "always")
            prefix = "every_word" if scheme == "always" else _PREFIX_OF_SCHEME[scheme]
            splits = metaspace.get("split") is not False
            if splits and not before:
                return "metaspace", prefix
            if splits and before == [{"type": "WhitespaceSplit"}] and scheme != "first":
                return "whitespace", prefix
    raise Unrecognised(f"It splits text with {names(splitters)}, in a way that has no rule for Unigram.")


def wordpiece_split(splitters: list[Step]) -> str:
    if splitters != [{"type": "BertPreTokenizer"}]:
        raise Unrecognised(f"It splits text with {names(splitters)}, which has no rule for WordPiece.")
    return "bert"
