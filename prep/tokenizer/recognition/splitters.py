"""From a pre-tokenizer to the kernel's split rule, and the runs of text that get a leading space."""

import orjson

from prep.tokenizer.pipeline import (
    DEEPSEEK_PATTERNS,
    METASPACE,
    RULE_OF_PATTERN,
    AddedToken,
    Prefix,
    Step,
    Unrecognised,
    flattened,
    names,
    require,
)

_PREFIX_OF_SCHEME: dict[str, Prefix] = {"never": "none", "always": "if_missing", "first": "first_if_missing"}


def byte_level_split(splitters: list[Step]) -> tuple[str, Prefix] | None:
    """Return None if the steps have no rule of their own."""
    if splitters[-1]["type"] != "ByteLevel":
        return None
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
            isolates = (split["behavior"], split["invert"]) in [("Isolated", False), ("Removed", True)]
            # `tokenizers` reads tiktoken's possessive forms in another way.
            if isolates and pattern in RULE_OF_PATTERN and "++" not in pattern:
                return RULE_OF_PATTERN[pattern], "none"
    return None


def regex_split(splitters: list[Step]) -> tuple[tuple[Step, ...], Prefix]:
    """Return the steps as the library reads them, with its defaults and in today's form."""
    from tokenizers import Tokenizer

    bare = {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    stated = bare | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters}}
    try:
        read = Tokenizer.from_buffer(orjson.dumps(stated)).pre_tokenizer.__getstate__()
    except Exception as error:  # The library has no narrower type.
        raise Unrecognised(f"Its pre-tokenizer is not valid ({error}).") from error
    steps = flattened(orjson.loads(read), "pretokenizers")
    require(sum(step["type"] == "ByteLevel" for step in steps) < 2, "It has two ByteLevel steps.")
    firsts = [step.get("prepend_scheme") == "first" for step in steps]
    if not any(firsts):
        return tuple(steps), "none"
    is_usual = not any(firsts[1:]) and steps[0]["replacement"] == METASPACE
    require(is_usual, "Its Metaspace has the scheme 'first', but is not the first step or has another mark.")
    return tuple(steps), "first_if_missing"


def _isolating(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def sentencepiece_prefix(
    normalizers: list[Step], splitters: list[Step], added: tuple[AddedToken, ...]
) -> tuple[list[Step], Prefix] | None:
    """Also return the normalizer's steps, without the last ones that write METASPACE: the rule does that."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}
    prepend = {"type": "Prepend", "prepend": METASPACE}
    # Gemma's splitter looks for spaces after all have been replaced, so it does nothing.
    idle = all(step["type"] == "Split" and step["pattern"] == {"String": " "} for step in splitters)
    if normalizers[-1:] == [replace] and idle and not any(s["invert"] for s in splitters):
        strips = any(each.normalized and (each.single_word or each.lstrip or each.rstrip) for each in added)
        if strips:  # Such a token looks for white space, which the rule would not yet have replaced.
            return None
        return (normalizers[:-2], "always") if normalizers[-2:-1] == [prepend] else (normalizers[:-1], "none")
    match splitters:
        case [{"type": "Metaspace", "replacement": "\u2581", "split": False} as metaspace]:
            if "add_prefix_space" not in metaspace:
                return normalizers, _PREFIX_OF_SCHEME[metaspace["prepend_scheme"]]
    return None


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
