"""A recipe: every setting that decides the bytes of an output.

The classes mirror the groups of conf/config.yaml, which holds the defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NewType

Count = NewType("Count", int)
"""A positive number, which people may type as `3.2e9`, `100M` or `100MiB`."""

Fraction = NewType("Fraction", float)
"""A number from 0 to 1."""

Label = NewType("Label", str)
"""A value to compare with a column's, by its spelling."""

Frame = Literal["eos", "bos", "both", "none", "tokenizer"]
CsvQuotes = Literal["doubled", "backslash", "none"]
SplitName = Literal["val", "train"]
SPLITS: tuple[SplitName, ...] = ("val", "train")


@dataclass(frozen=True)
class Filter:
    drop_blank: bool
    min_characters: int | None
    max_characters: int | None
    min: Mapping[str, float]
    max: Mapping[str, float]
    one_of: Mapping[str, tuple[Label, ...]]
    none_of: Mapping[str, tuple[Label, ...]]


@dataclass(frozen=True)
class Normalize:
    unicode: Literal["NFC", "NFKC", "NFD", "NFKD"] | None
    line_ends: bool
    control_characters: bool
    white_space: bool
    function: str | None


@dataclass(frozen=True)
class Template:
    column: str | None
    cases: Mapping[str, str]
    default: str | None


@dataclass(frozen=True)
class Source:
    path: tuple[str, ...]
    val_path: tuple[str, ...]
    exclude: tuple[str, ...]
    dataset: str | None
    config: str | None
    split: str
    revision: str | None
    format: str
    encoding: str
    csv_quotes: CsvQuotes
    text_column: str
    id_column: str | None
    separator: str
    max_bytes: Count | None
    val_max_bytes: Count | None
    block_bytes: Count
    max_document_bytes: Count
    on_error: Literal["fail", "skip"]
    max_skipped_share: Fraction
    filter: Filter
    normalize: Normalize
    template: Template

    @property
    def is_set(self) -> bool:
        return bool(self.path or self.dataset)


@dataclass(frozen=True)
class Ingredient:
    """A source in a mixture."""

    name: str
    weight: float
    max_passes: Count
    source: Source


@dataclass(frozen=True)
class TokenizerSettings:
    name: str | None
    """None: train a forgebpe model on the input."""
    revision: str | None = None
    eos: int | str | None = None
    bos: int | str | None = None
    frame: Frame = "eos"
    special_text: Literal["text", "control"] = "text"
    pad: str | None = None
    """Added as the pad token if the tokenizer has none."""
    padding_side: Literal["left", "right"] | None = None
    add_tokens: tuple[str, ...] = ()
    """Added as special tokens, after the pad token."""
    trust_remote_code: bool = False


@dataclass(frozen=True)
class TrainTokenizer:
    vocabulary_size: Count
    sample_bytes: Count


@dataclass(frozen=True)
class Shuffle:
    mode: Literal["none", "block", "global"]
    seed: int


@dataclass(frozen=True)
class Dedup:
    mode: Literal["none", "exact"]


@dataclass(frozen=True)
class Split:
    mode: Literal["none", "every_nth", "head", "rows", "hash"]
    every: Count
    val_tokens: Count
    fraction: Fraction
    seed: int
    column: str | None


@dataclass(frozen=True)
class Budget:
    tokens: Count | None
    train_tokens: Count | None
    on_short: Literal["warn", "fail"]


@dataclass(frozen=True)
class Pack:
    mode: Literal["none", "concat", "best_fit"]
    length: Count | None


@dataclass(frozen=True)
class Output:
    format: str
    dtype: Literal["auto", "uint16", "uint32"]
    shard_tokens: Count | None
    name: str
    val_name: str | None
    digits: Count
    numbering: Literal["by_split", "continuous"]


@dataclass(frozen=True)
class UnigramCounts:
    enabled: bool
    length: Count | None


@dataclass(frozen=True)
class Mask:
    enabled: bool
    size: Count | None


@dataclass(frozen=True)
class Recipe:
    source: Source
    mixture: tuple[Ingredient, ...]
    tokenizer: TokenizerSettings
    train_tokenizer: TrainTokenizer
    shuffle: Shuffle
    dedup: Dedup
    split: Split
    budget: Budget
    pack: Pack
    output: Output
    unigram_counts: UnigramCounts
    mask: Mask

    @property
    def sources(self) -> dict[str | None, Source]:
        """By their names in the mixture; without one, the only source has none."""
        return {each.name: each.source for each in self.mixture} or (
            {None: self.source} if self.source.is_set else {}
        )
