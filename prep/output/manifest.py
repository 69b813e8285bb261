"""`manifest.json`: what an output holds and what made it. The same job gives the same manifest anywhere."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import orjson

from prep import storage
from prep.errors import UserError
from prep.filenames import MANIFEST
from prep.output.stored_recipe import load_recipe
from prep.recipe import Recipe, SplitName

FORMAT_VERSION = 4
"""The newest. An output gets the oldest version that has its format, so that older code can still read it."""
LOSS_MASK_VERSION = 4
"""The first that has loss masks. Older code must refuse such an output, or it would train on the prompts."""
NOTES = {
    "lone_surrogates": "{} halves of surrogate pairs in the JSON became U+FFFD.",
    "nans_in_json": "{} values in the JSON are NaN, and were read as null.",
    "joined_rows": "In {} of the documents, a quotation spans lines that each look like a row of the table. "
    "If they are rows, and the file does not quote its cells, set source.csv_quotes=none.",
    "needless_quotes": "In {} of the documents, a cell that needs no quoting has lost the quotation marks "
    "around it. If they are part of the text, set source.csv_quotes=none.",
    "truncated_pages": "{} of the documents come from pages that the crawler did not store to their end.",
    "control_ids_in_text": "The tokenizer gave {} control ids for text that contains them.",
    "bytes_without_token": "The tokenizer has no token for {} bytes of the text, and dropped them.",
    "values_as_strings": "{} values of the other columns have no type in this format, and became strings.",
    "non_finite_numbers": "{} numbers of the other columns are NaN or infinite, and became null. "
    "output.format=text_parquet keeps them.",
    "conversations_cut": "{} conversations were too long, and lost their end.",
    "reasoning_omitted": "The chat template left out reasoning in {} conversations. Many keep only that of "
    "the last turn, or none.",
    "json_columns": "{} of the columns or fields have no one parquet type, and hold strings of JSON.",
}
"""How to tell the user of each of the manifest's `notes`."""
FIM_HOLES = "fim_holes"
"""The one note that is no warning: how many holes `fim` has cut."""
BYTES_PER_TOKEN = "bytes_per_token"

Json = dict[str, Any]
_LEAVES_THE_FOLDER = re.compile(r"^/|(^|/)\.\.(/|$)|\\")
_DOCUMENTS = {"read": int, "kept": int, "dropped": {str: int}}
_STRUCTURE = {
    "files": [{"split": str | None, "tokens": int | None, "bytes": int, "sha256": str}],
    "documents": _DOCUMENTS,
    **dict.fromkeys(("text_bytes", "partial_row_tokens", "padding_tokens"), int),
    "sources": {str: {"documents": _DOCUMENTS, "tokens": {str: int}, "repeated_tokens": int}},
    "notes": {str: int},
    "dtype": str,
    **dict.fromkeys(("row_length", "ragged_rows"), int | None),
    "input": {
        "commits": dict | None,
        "files": [{"name": str, "split": str, "bytes": int, "source": str | None}],
    },
    "tokenizer": {"name": str | None, "sha256": str, "id_limit": int, "before": [int], "after": [int]},
}
"""A list stands for any number of such items, and the key `str` for any number of names."""
_WITH_LOSS_MASKS = {"trained_tokens": {str: int}, "sources": {str: {"trained_tokens": {str: int}}}}
_TRAINED_ON = {
    **dict.fromkeys(("words", "distinct_words"), int),
    "sources": [{"name": str | None, "text_bytes": int, "documents": _DOCUMENTS}],
}


class DamagedManifestError(UserError):
    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"{MANIFEST} is damaged: {self.fault}. Run the job again, into an empty folder."


@dataclass(frozen=True)
class FileRecord:
    name: str
    split: SplitName | None
    """None, like `tokens`, for a file that is not a shard."""
    tokens: int | None
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    files: list[FileRecord]
    documents: Json
    """`read`, `kept`, and `dropped` by reason."""
    text_bytes: int
    """The size of the kept documents' text."""
    partial_row_tokens: int
    """What packing dropped at the ends of the splits."""
    padding_tokens: int
    """What packing added. The files' `tokens` include it."""
    sources: Json
    """For each source of a mixture, its `documents`, its `tokens` by split, and its `repeated_tokens`."""
    notes: dict[str, int]
    dtype: str
    row_length: int | None
    """With packing, the tokens in a row; the most, if rows are ragged."""
    stored_recipe: Json
    input: Json
    tokenizer: Json
    ragged_rows: int | None = None
    """The number of packed rows, if they differ in length. Otherwise it is not stored."""
    trained_tokens: dict[str, int] | None = None
    """By split, and stored only if the output has loss masks. Each of `sources` then has its own."""
    format_version: int = 1

    @property
    def has_loss_masks(self) -> bool:
        return self.trained_tokens is not None

    @property
    def bpe_training(self) -> Json | None:
        """What the job has trained its BPE on, if it has. For forgebpe, `trained_on` is only a hash."""
        return trained_on if isinstance(trained_on := self.tokenizer.get("trained_on"), dict) else None

    @cached_property
    def recipe(self) -> Recipe:
        """Without the input's paths and the tokenizer's name, which are not stored."""
        return load_recipe(self.stored_recipe)

    def damage(self) -> str | None:
        """Say what is wrong with the manifest's own structure, if anything is. No hash covers that."""
        fields = vars(self) | {"files": [vars(file) for file in self.files]}
        for structure in (_STRUCTURE, _WITH_LOSS_MASKS) if self.has_loss_masks else (_STRUCTURE,):
            if fault := next(_mismatches("it", fields, structure), None):
                return fault
        if self.bpe_training and (fault := next(_mismatches("it", self.bpe_training, _TRAINED_ON), None)):
            return fault
        try:
            self.recipe  # noqa: B018  Loading it checks it.
        except KeyError as key:
            return f"it lacks {key}"
        except (TypeError, AttributeError):
            return "a setting of its recipe has the wrong type"
        return None

    @property
    def format(self) -> str:
        return self.recipe.output.format

    def shards(self, split: SplitName | None = None, source: str | None = None) -> list[FileRecord]:
        """With `source`, return only that source's own validation file."""
        shards = [file for file in self.files if file.split and split in (None, file.split)]
        return (
            shards if source is None else [each for each in shards if each.name == self.val_files.get(source)]
        )

    @property
    def source_names(self) -> list[str | None]:
        """An output that is not a mixture has one source, with the name None."""
        return [*self.sources] or [None]

    @property
    def repeated_tokens(self) -> int:
        return sum(int(source["repeated_tokens"]) for source in self.sources.values())

    def repeats(self, source: str | None) -> bool:
        """Whether a mixture has gone through this source more than once."""
        return source is not None and self.sources[source]["repeated_tokens"] > 0

    @property
    def val_files(self) -> dict[str, str]:
        """The name of each source's own validation file."""
        return {name: each["val_file"] for name, each in self.sources.items() if "val_file" in each}

    def tokens(self, split: SplitName | None = None) -> int:
        return sum(shard.tokens or 0 for shard in self.shards(split))

    def text_tokens(self) -> int:
        """Return how many tokens the `text_bytes` gave, with their frames."""
        return self.tokens() + self.partial_row_tokens - self.padding_tokens - self.repeated_tokens

    def bytes_per_token(self, source: str | None = None) -> float | None:
        """Of the output, or of a source of its mixture. The first release did not record it."""
        figure = (self.tokenizer if source is None else self.sources[source]).get(BYTES_PER_TOKEN)
        return figure if isinstance(figure, float) else None

    def note_sentences(self) -> list[str]:
        warned = {name: times for name, times in self.notes.items() if name != FIM_HOLES}
        return [NOTES.get(name, f"{name}: {{}}").format(f"{times:,}") for name, times in warned.items()]

    def serialise(self) -> bytes:
        fields = {name.removeprefix("stored_"): value for name, value in asdict(self).items()}
        for name in ("ragged_rows", "trained_tokens"):
            if fields[name] is None:
                del fields[name]
        return to_json({"format_version": self.format_version, **fields})

    @classmethod
    def find(cls, output_uri: str) -> "Manifest | None":
        """Return the folder's manifest; None if it has none, or only another program's."""
        return cls.read(storage.join(output_uri, MANIFEST))

    @classmethod
    def read(cls, uri: str) -> "Manifest | None":
        fields = read_json(uri)
        if not is_our_manifest(fields):
            return None
        if (version := fields["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{uri} has format version {version}, which is not known here. Upgrade shardmill."
            )
        try:
            fields["files"] = [FileRecord(**file) for file in fields["files"]]
            manifest = cls(stored_recipe=fields.pop("recipe"), **fields)
            return manifest if all(is_inside(file.name) for file in manifest.files) else None
        except TypeError:
            return None

    @classmethod
    def load(cls, output_uri: str) -> "Manifest":
        if manifest := cls.find(output_uri):
            if fault := manifest.damage():
                raise DamagedManifestError(fault)
            return manifest
        raise UserError(
            f"{output_uri} is not a finished output: it has no readable {MANIFEST}. "
            "Check the path; if a run was stopped, run it again."
        )


def _mismatches(name: str, value: Any, expected: Any) -> Iterator[str]:
    if not isinstance(value, type(expected) if isinstance(expected, dict | list) else expected):
        yield f"its {name} has the wrong type"
    elif isinstance(expected, list):
        for item in value:
            yield from _mismatches(name, item, expected[0])
    elif isinstance(expected, dict):
        for key, part in (dict.fromkeys(value, expected[str]) if str in expected else expected).items():
            yield from _mismatches(key, value[key], part) if key in value else [f"it lacks {key!r}"]


def is_our_manifest(fields: Json) -> bool:
    """Other programs write a `manifest.json` too."""
    return {"format_version", "files", "recipe"} <= fields.keys()


def is_inside(name: str) -> bool:
    """Whether a listed name stays inside the output's folder. That matters, since such files get deleted."""
    return not _LEAVES_THE_FOLDER.search(name)


def to_json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def read_json(uri: str) -> Json:
    """Return a file's object; an empty one if it is missing or holds anything else."""
    try:
        value = orjson.loads(storage.read_if_present(uri) or b"")
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}
