"""Trains on counted words, and writes the result as a `tokenizer.json`.

The ids are those that `tokenizers` gives: the special tokens, then the 256 bytes, then one for each merge.
"""

from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from prep.errors import UserError, refuse_first
from prep.numerals import size
from prep.recipe import TokenizerSettings, TrainTokenizer, WordSplit
from prep.tokenizer.bpe.counting import WordCounts
from prep.tokenizer.bpe.merging import BYTES, MOST_DISTINCT_BYTES, find_merges
from prep.tokenizer.byte_level import CHARACTERS
from prep.tokenizer.origin.conversion import BYTE_LEVEL, byte_level_bpe
from prep.tokenizer.origin.files import FoundTokenizer
from prep.tokenizer.origin.folder import TokenizerConfig
from prep.tokenizer.origin.tokenizer_json import Json, TokenizerJson
from prep.tokenizer.pipeline import DEEPSEEK_PATTERNS, PATTERNS
from prep.tokenizer.resolve import resolve_found
from prep.tokenizer.roles import WELL_KNOWN_BOS
from prep.tokenizer.spec import TokenizerSpec

BYTE_ORDER = sorted(range(BYTES), key=CHARACTERS.__getitem__)
"""The byte of each of the first tokens. `tokenizers` sorts them by their characters, which decides ties."""
MOST_IDS = 1 << 20
MOST_VOCABULARY_BYTES = 32 << 20

Merges = Sequence[tuple[int, int]]


def check_training(training: TrainTokenizer) -> None:
    refuse_first(_conflicts(training))


def _conflicts(training: TrainTokenizer) -> Iterator[str]:
    special, key = training.special_tokens, "train_tokenizer.special_tokens"
    if not BYTES + len(special) <= training.vocabulary_size <= MOST_IDS:
        yield (
            f"train_tokenizer.vocabulary_size cannot be {training.vocabulary_size:,}. The bytes and the "
            f"special tokens take {BYTES + len(special)} ids, and the most is {MOST_IDS:,}."
        )
    if training.max_token_bytes == 1:
        yield "train_tokenizer.max_token_bytes=1 allows no merge. Raise it, or set it to null."
    splitter = Tokenizer.from_str(_tokenizer_json(training.split, {}, (), ()).serialise().decode())
    for number, token in enumerate(special):
        if not token:
            yield f"{key} holds an empty token. Remove it, or give its text."
        if token in special[:number]:
            yield f"{key} lists {token!r} twice. Remove one."
        if token in CHARACTERS or len(splitter.pre_tokenizer.pre_tokenize_str(token)) == 1:
            yield _could_be_learnt(token)


def _could_be_learnt(token: str) -> str:
    return (
        f"train_tokenizer.special_tokens: {token!r} could also be learnt from the text, which would then "
        "give its id. Choose a text with both letters and symbols, such as <|name|>."
    )


def merges_of(words: WordCounts, training: TrainTokenizer) -> Merges:
    """Return the merges that fill the vocabulary, or as many as the words give."""
    longest = training.max_token_bytes or MOST_DISTINCT_BYTES
    return find_merges(words, _merges_wanted(training), BYTE_ORDER, training.min_count, longest)


def _merges_wanted(training: TrainTokenizer) -> int:
    return training.vocabulary_size - BYTES - len(training.special_tokens)


def trained(words: WordCounts, training: TrainTokenizer, settings: TokenizerSettings) -> TokenizerSpec:
    merges = merges_of(words, training)
    if missing := _merges_wanted(training) - len(merges):
        limits = {"min_count": training.min_count > 1, "max_token_bytes": training.max_token_bytes}
        remedies = [
            "Train on more text" + (" (train_tokenizer.sample_bytes)" if training.sample_bytes else ""),
            *(f"relax train_tokenizer.{key}" for key in limits if limits[key]),
            f"or set train_tokenizer.vocabulary_size={training.vocabulary_size - missing}",
        ]
        raise UserError(
            f"The text runs out of pairs at a vocabulary of {training.vocabulary_size - missing:,}, short of "
            f"the {training.vocabulary_size:,} asked for. {', '.join(remedies)}."
        )
    return with_merges(merges, training, settings)


def with_merges(merges: Merges, training: TrainTokenizer, settings: TokenizerSettings) -> TokenizerSpec:
    """If merges are missing, unused ids fill the vocabulary. A job checks its settings with such a one."""
    special, names = training.special_tokens, _token_names(merges)
    if learnt := next(iter({*special} & {*names}), None):
        raise UserError(_could_be_learnt(learnt))
    # No byte-level text has a space.
    unused = (f"<unused {number}>" for number in range(len(merges), _merges_wanted(training)))
    vocabulary = {name: id_ for id_, name in enumerate([*special, *names, *unused])}
    named_merges = [(names[left], names[right]) for left, right in merges]
    options: Json = {"additional_special_tokens": list(special), "clean_up_tokenization_spaces": False}
    if len(begins := [token for token in special if token in WELL_KNOWN_BOS]) == 1:
        options["bos_token"] = begins[0]
    tokenizer = _tokenizer_json(training.split, vocabulary, named_merges, special)
    return resolve_found(
        FoundTokenizer(tokenizer, TokenizerConfig(options), keeps_special_apart=True), settings
    )


def _token_names(merges: Merges) -> list[str]:
    names, total = [CHARACTERS[byte] for byte in BYTE_ORDER], 0
    for left, right in merges:
        names.append(names[left] + names[right])
        if (total := total + len(names[-1])) > MOST_VOCABULARY_BYTES:
            raise UserError(
                f"The words are so long that the tokens would take over {size(MOST_VOCABULARY_BYTES)}. "
                "Set train_tokenizer.max_token_bytes, as to 128."
            )
    return names


def _tokenizer_json(
    split: WordSplit, vocabulary: dict[str, int], merges: Sequence[tuple[str, str]], special: Sequence[str]
) -> TokenizerJson:
    special_ids = {token: vocabulary[token] for token in special}
    return byte_level_bpe(vocabulary, merges, special_ids, pre_tokenizer(split), whole_words=False)


def pre_tokenizer(split: WordSplit) -> Json:
    """Return the rule as the models that have it state it."""
    with_gpt2_pattern = BYTE_LEVEL | {"use_regex": True}
    if split == "gpt2":
        return with_gpt2_pattern
    if split == "starcoder":
        steps = [{"type": "Digits", "individual_digits": True}, with_gpt2_pattern]
    else:
        patterns = DEEPSEEK_PATTERNS if split == "deepseek" else PATTERNS[split][:1]
        isolating = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [*(isolating | {"pattern": {"Regex": each}} for each in patterns), BYTE_LEVEL]
    return {"type": "Sequence", "pretokenizers": steps}
