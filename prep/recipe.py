"""A job's settings, with their defaults. A `Recipe` decides the output's bytes, and an `Execution` does not.

The classes mirror the groups of conf/config.yaml, and their annotations are the schema. The names and the
order of a recipe's fields are stored in every manifest, so neither may change. Nor may a default: a
manifest leaves out each newer key that has its default.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NewType

Count = NewType("Count", int)
"""A positive number, which people may type as `3.2e9`, `100M` or `100MiB`."""

Fraction = NewType("Fraction", float)
"""A number from 0 to 1."""

Label = NewType("Label", str)
"""A value that is compared, as text, with the values of a column."""

CodeHash = NewType("CodeHash", str)
"""A hash of the user's code. Such a field is no config key: the resolve step fills it in."""

Frame = Literal["eos", "bos", "both", "none", "tokenizer"]
CsvQuotes = Literal["doubled", "backslash", "none"]
Dropped = Literal["none", "sample", "all"]
Compression = Literal["zstd", "gzip", "none"]
Device = Literal["auto", "cpu", "gpu"]
WordSplit = Literal["gpt2", "llama3", "qwen", "qwen3_5", "o200k", "tekken", "deepseek", "starcoder"]
SplitName = Literal["val", "train"]
SPLITS: tuple[SplitName, ...] = ("val", "train")


class Stated(str):
    """A value that the user has written, though it may equal the default.

    It matters only for the keys of `tokenizer`, which a job otherwise takes from the output that it reads.
    """


STATED_KEYS = ("name", "frame", "special_text")
"""Those of `tokenizer` whose default is a choice, and not the lack of one."""


@dataclass(frozen=True)
class Filter:
    drop_blank: bool = True
    min_characters: int | None = None
    max_characters: int | None = None
    min: Mapping[str, float] = field(default_factory=dict)
    max: Mapping[str, float] = field(default_factory=dict)
    one_of: Mapping[str, tuple[Label, ...]] = field(default_factory=dict)
    none_of: Mapping[str, tuple[Label, ...]] = field(default_factory=dict)
    min_tokens: int | None = None
    max_tokens: Count | None = None

    def longest_conversation(self, row_length: int | None) -> int | None:
        """Return the most tokens that one may have. It must also fit a row, since packing never cuts one."""
        return min(filter(None, [self.max_tokens, row_length]), default=None)


@dataclass(frozen=True)
class Normalize:
    unicode: Literal["NFC", "NFKC", "NFD", "NFKD"] | None = None
    line_ends: bool = False
    control_characters: bool = False
    white_space: bool = False
    function: str | None = None
    function_code: CodeHash | None = None
    function_imports: CodeHash | None = None
    """A hash of the user's other modules that the function's module imports, if there are any."""


@dataclass(frozen=True)
class Template:
    column: str | None = None
    cases: Mapping[str, str] = field(default_factory=dict)
    default: str | None = None


@dataclass(frozen=True)
class TransformSettings:
    """An entry of `source.transforms`."""

    name: str
    kind: object
    """A name. From Python it may be a function, class or instance, until the resolve step pins it."""
    options: Mapping[str, Any] = field(default_factory=dict)
    code: CodeHash | None = None

    @property
    def key(self) -> str:
        return f"source.transforms.{self.name}"

    @property
    def is_built_in(self) -> bool:
        """The user's code is named with its module, so a kind of one word is shardmill's own."""
        return isinstance(self.kind, str) and not {*self.kind} & {*":. "}


@dataclass(frozen=True)
class Source:
    path: tuple[str, ...] = ()
    val_path: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    dataset: str | None = None
    config: str | None = None
    split: str = "train"
    revision: str | None = None
    format: str = "auto"
    encoding: str = "utf-8"
    csv_quotes: CsvQuotes = "doubled"
    text_column: str = "text"
    id_column: str | None = None
    separator: str = "<|endoftext|>"
    max_bytes: Count | None = None
    val_max_bytes: Count | None = None
    block_bytes: Count = Count(16 << 20)
    max_document_bytes: Count = Count(256 << 20)
    on_error: Literal["fail", "skip"] = "fail"
    max_skipped_share: Fraction = Fraction(0.5)
    filter: Filter = Filter()
    normalize: Normalize = Normalize()
    template: Template = Template()
    transforms: tuple[TransformSettings, ...] = ()
    field: str | None = None
    decode: bool = False
    tokenizer: str | None = None
    """That of shards which another tool wrote. The resolve step puts its hash here."""

    @property
    def is_set(self) -> bool:
        return bool(self.path or self.dataset)

    @property
    def is_chat(self) -> bool:
        """Whether its records are conversations, which have no column of text."""
        return any(each.kind == "chat" for each in self.transforms)

    @property
    def user_code(self) -> list[str]:
        """The user's classes and functions that the text goes through."""
        function = self.normalize.function
        kinds = [str(each.kind) for each in self.transforms if not each.is_built_in]
        return [*kinds, function] if function else kinds

    @property
    def is_code(self) -> bool:
        """Whether the job asks for source code, so that a web page or a data file in a tree is code too."""
        return any(each.kind == "fim" for each in self.transforms)


@dataclass(frozen=True)
class MixtureComponent:
    name: str
    weight: float
    max_passes: Count = Count(1)
    source: Source = Source()
    val_tokens: int | None = None
    """None leaves it its share of `split.val_tokens`."""


@dataclass(frozen=True)
class TokenizerSettings:
    name: str | None = "openai-community/gpt2"
    """None: train one on the input."""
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
    vocabulary_size: Count = Count(4096)
    sample_bytes: Count | None = Count(10 << 20)
    kind: Literal["forgebpe", "bpe"] = "forgebpe"
    split: WordSplit = "gpt2"
    special_tokens: tuple[str, ...] = ("<|endoftext|>",)
    min_count: Count = Count(1)
    max_token_bytes: Count | None = None
    only: bool = False
    """Whether the job ends with the tokenizer, and writes no shards."""


@dataclass(frozen=True)
class Shuffle:
    mode: Literal["none", "block", "global"] = "none"
    seed: int = 42


@dataclass(frozen=True)
class Dedup:
    mode: Literal["none", "exact", "minhash"] = "none"
    ngram: Count = Count(5)
    bands: Count = Count(14)
    rows: Count = Count(8)


@dataclass(frozen=True)
class Split:
    mode: Literal["none", "every_nth", "head", "rows", "hash"] = "none"
    every: Count = Count(100)
    val_tokens: Count = Count(10_000_000)
    fraction: Fraction = Fraction(0.0)
    seed: int = 42
    column: str | None = None


@dataclass(frozen=True)
class Budget:
    tokens: Count | None = None
    train_tokens: Count | None = None
    on_short: Literal["warn", "fail"] = "warn"


@dataclass(frozen=True)
class Pack:
    mode: Literal["none", "concat", "best_fit"] = "none"
    length: Count | None = None


@dataclass(frozen=True)
class OutputSettings:
    format: str = "raw"
    dtype: Literal["auto", "uint16", "uint32"] = "auto"
    shard_tokens: Count | None = Count(100_000_000)
    name: str = "{split}_{number}"
    val_name: str | None = None
    digits: Count = Count(3)
    numbering: Literal["by_split", "continuous"] = "by_split"
    compression: Compression = "zstd"
    dropped: Dropped = "none"


@dataclass(frozen=True)
class UnigramCounts:
    enabled: bool = False
    length: Count | None = None


@dataclass(frozen=True)
class MaskSettings:
    enabled: bool = False
    size: Count | None = None


@dataclass(frozen=True)
class Recipe:
    source: Source = Source()
    mixture: tuple[MixtureComponent, ...] = ()
    tokenizer: TokenizerSettings = TokenizerSettings()
    train_tokenizer: TrainTokenizer = TrainTokenizer()
    shuffle: Shuffle = Shuffle()
    dedup: Dedup = Dedup()
    split: Split = Split()
    budget: Budget = Budget()
    pack: Pack = Pack()
    output: OutputSettings = OutputSettings()
    unigram_counts: UnigramCounts = UnigramCounts()
    mask: MaskSettings = MaskSettings()
    after: tuple[str, ...] = ()

    @property
    def sources(self) -> dict[str | None, Source]:
        """The sources by their names in the mixture. Without a mixture, the one source has the name None."""
        if self.mixture:
            return {each.name: each.source for each in self.mixture}
        return {None: self.source} if self.source.is_set else {}


@dataclass(frozen=True)
class Execution:
    """Where a job runs and how fast. Users find these in several groups, so each field names its key."""

    mode: Annotated[Literal["auto", "ray", "inline"], "execution.mode"] = "auto"
    workers: Annotated[Count | None, "execution.workers"] = None
    force: Annotated[bool, "execution.force"] = False
    check_shards: Annotated[bool, "execution.check_shards"] = True
    engine: Annotated[Literal["auto", "reference"], "tokenizer.engine"] = "auto"
    output_uri: Annotated[str, "output.uri"] = "out/text"
    dated: Annotated[bool, "output.dated"] = False
    overwrite: Annotated[bool, "output.overwrite"] = False
    trainers: Annotated[tuple[str, ...], "output.trainer"] = ()
    scratch_uri: Annotated[str | None, "scratch.uri"] = None
    keep_scratch: Annotated[bool, "scratch.keep"] = False
    scores_uri: Annotated[str | None, "scores.uri"] = None
    mask_device: Annotated[Device, "mask.device"] = "auto"
    gpu_wait_seconds: Annotated[Count, "mask.gpu_wait_seconds"] = Count(900)
    push_dataset: Annotated[str | None, "push.dataset"] = None
    push_private: Annotated[bool, "push.private"] = True
