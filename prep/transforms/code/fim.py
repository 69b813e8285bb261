"""`fim`: its options, the convention that they give with a vocabulary, and the choice of holes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prep.arrays import Flags, Int64s, flags, with_columns
from prep.errors import UserError
from prep.fingerprint import random_ranks
from prep.recipe import Count, Fraction, Recipe, TransformSettings
from prep.records import KEY_PREFIX, PAYLOAD_PREFIX, Column, Records, drop
from prep.tokenizer.control import ControlTokens
from prep.tokenizer.engine import joined_text
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.built_in import BuiltIn
from prep.transforms.code.conventions import (
    CONVENTIONS,
    SHARE_OF_FILES_WITH_HOLES,
    Convention,
    Family,
    convention_of,
    find_family,
)
from prep.transforms.hashes import hashes_of

KIND = "fim"
REPOSITORY, PATH = f"{KEY_PREFIX}repository", f"{KEY_PREFIX}path"
WITH_HOLE = f"{PAYLOAD_PREFIX}with_hole"
"""Where a document gets only one hole, its file is not known until the files are joined. So each file of a
chosen repository has this second version of its ids, as uint32, without the repository's name or a frame."""
DEFAULT_DOCUMENT_TOKENS = Count(1 << 20)
LONGEST_DOCUMENT = 1 << 26
"""In tokens. A task holds a document in memory."""
_TOKEN_OPTIONS = ("prefix_token", "suffix_token", "middle_token")


@dataclass(frozen=True)
class Fim(BuiltIn):
    """An option that is None takes the convention's value."""

    rate: Fraction | None = None
    spm_rate: Fraction | None = None
    seed: int = 42
    prefix_token: str | None = None
    suffix_token: str | None = None
    middle_token: str | None = None
    convention: Family | None = None
    repositories: bool = False
    repository_column: str | None = None
    path_column: str | None = None
    """Without these two, a file's name gives both: its first folder is the repository."""
    max_document_tokens: Count = DEFAULT_DOCUMENT_TOKENS

    @property
    def reads(self) -> tuple[Column, ...]:
        return tuple(Column(name, "label") for name in (self.repository_column, self.path_column) if name)

    @property
    def reasons(self) -> Mapping[str, str]:
        return {"no_repository": "The file names no repository", "no_path": "The file has no path"}

    def pin(self) -> "Fim":
        tokens = {getattr(self, option) for option in _TOKEN_OPTIONS}
        if tokens != {None} and (len(tokens) < len(_TOKEN_OPTIONS) or None in tokens):
            raise UserError(f"{', '.join(_TOKEN_OPTIONS)} go together. Set them to three different tokens.")
        for option in ("repository_column", "path_column", "max_document_tokens"):
            if not self.repositories and getattr(self, option) != getattr(Fim, option):
                raise UserError(f"{option} does nothing without repositories=true. Set that, or remove it.")
        if self.max_document_tokens > LONGEST_DOCUMENT:
            raise UserError(f"max_document_tokens is over {LONGEST_DOCUMENT:,}. Lower it.")
        return self

    def with_tokenizer(self, tokenizer: TokenizerSpec) -> "ResolvedFim":
        vocabulary = ControlTokens.of(tokenizer.definition).ids
        style = convention_of(self.convention or find_family(vocabulary) or "starcoder", vocabulary)
        if self.prefix_token and self.suffix_token and self.middle_token:
            style = replace(style, tokens=(self.prefix_token, self.suffix_token, self.middle_token))
        rates = {name: rate for name in ("rate", "spm_rate") if (rate := getattr(self, name)) is not None}
        style = replace(style, **rates)
        ids = {token: vocabulary[token] for token in self._needed_tokens(style, vocabulary)}
        if self.repositories and style.holes == "any_file" and style.spm_rate:
            raise UserError("DeepSeek's repositories have no SPM order. Set spm_rate=0.")
        return ResolvedFim(
            seed=self.seed,
            repositories=self.repositories,
            repository_column=self.repository_column,
            path_column=self.path_column,
            max_document_tokens=self.max_document_tokens,
            style=style,
            ids=ids,
            frame=(tokenizer.before, tokenizer.after),
        )

    def _needed_tokens(self, style: Convention, vocabulary: Mapping[str, int]) -> list[str]:
        for_holes = style.tokens if style.rate else ()
        for_repositories = style.repository_tokens or () if self.repositories else ()
        needed = [*for_holes, *for_repositories]
        if not (missing := [token for token in needed if token not in vocabulary]):
            return needed
        remedy = f"Add what is missing with 'tokenizer.add_tokens=[{','.join(missing)}]'"
        if self.prefix_token or missing[0] not in for_holes:
            raise UserError(f"the tokenizer has no control token {missing[0]}. {remedy}.")
        known = ", ".join(each.tokens[0] for each in CONVENTIONS.values())
        raise UserError(
            f"the tokenizer has no tokens to fill in the middle, such as {known}. {remedy}, and give the "
            f"model an embedding for each. Or name three of its own as {', '.join(_TOKEN_OPTIONS)}."
        )

    def load(self) -> Callable[[Records], Records]:
        return self._add_names if self.repositories else lambda records: records

    def _add_names(self, records: Records) -> Records:
        if self.reads:
            repositories, paths = (records[column.field] for column in self.reads)
        else:
            names = pc.extract_regex(records["file"], r"(?s)^(?P<repository>[^/]*)/(?P<path>.*)")
            repositories, paths = (pc.struct_field(names, at) for at in range(2))
        columns = {REPOSITORY: _on_one_line(repositories), PATH: _on_one_line(paths)}
        is_empty = (~flags(pc.not_equal(pc.utf8_trim_whitespace(each), "")) for each in columns.values())
        return drop(with_columns(records, columns), zip(self.reasons, is_empty, strict=True))


class Holes(NamedTuple):
    """A value for each text. One that is not chosen is all prefix."""

    is_chosen: Flags
    is_spm: Flags
    starts: Int64s
    stops: Int64s
    """Of the middle, in bytes."""


@dataclass(frozen=True)
class ResolvedFim(Fim):
    """`fim` with a vocabulary. The options for rates and tokens have gone into `style`."""

    style: Convention = CONVENTIONS["starcoder"]
    ids: Mapping[str, int] = field(default_factory=dict, hash=False)
    """Of the tokens that the job writes."""
    frame: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    """The ids before and after a document."""

    @property
    def identity(self) -> object:
        """The frame is left out, since `after` compares documents without it."""
        return replace(self, frame=((), ()))

    @property
    def has_one_hole(self) -> bool:
        """Whether a document of several files gets at most one."""
        return self.repositories and self.style.holes != "many_files"

    def choose_holes(self, texts: pa.LargeStringArray, repositories: pa.LargeStringArray | None) -> Holes:
        """The seed and a hash of the text decide. Whether a repository is chosen depends on its name."""
        hashes = hashes_of(texts)[:, 0]
        if repositories is None:
            is_chosen = self._draw(hashes, "file") < self.style.rate
        else:
            is_chosen = self._draw(hashes_of(repositories)[:, 0], "repository") < self.style.rate
            if not self.has_one_hole:
                is_chosen &= self._draw(hashes, "file") < SHARE_OF_FILES_WITH_HOLES
        is_spm = is_chosen & (self._draw(hashes, "order") < self.style.spm_rate)
        shares = np.sort([self._draw(hashes, name) for name in ("one cut", "other cut")], axis=0)
        return Holes(is_chosen, is_spm, *_cuts_at_characters(texts, is_chosen, shares))

    def _draw(self, hashes: NDArray[np.uint64], purpose: str) -> NDArray[np.float64]:
        """Return a number from 0 to just under 1 for each hash. A float holds 53 bits exactly."""
        return (random_ranks(hashes, KIND, self.seed, purpose) >> np.uint64(11)) / 2.0**53


def fim_entries(recipe: Recipe) -> list[TransformSettings]:
    """It also takes a stored recipe, whose sources name no input."""
    sources = [each.source for each in recipe.mixture] or [recipe.source]
    return [each for source in sources for each in source.transforms if each.kind == KIND]


def joins_repositories(entry: TransformSettings) -> bool:
    return entry.kind == KIND and bool(entry.options.get("repositories"))


def _cuts_at_characters(texts: pa.LargeStringArray, is_chosen: Flags, shares: NDArray[np.float64]) -> Int64s:
    """Turn shares of a text's characters into byte offsets. A text of n characters has n + 1 places."""
    data, offsets = joined_text(texts)
    sizes = np.diff(offsets)
    cuts: Int64s = np.where(is_chosen, (shares * (sizes + 1)).astype(np.int64), sizes)
    filled = np.flatnonzero(sizes)
    beyond_ascii = filled[np.maximum.reduceat(data, offsets[filled]) >= 0x80]  # Few files of code are.
    for at in beyond_ascii[is_chosen[beyond_ascii]].tolist():
        continuations = np.flatnonzero(data[offsets[at] : offsets[at + 1]] & 0xC0 == 0x80)
        characters = (shares[:, at] * (sizes[at] - len(continuations) + 1)).astype(np.int64)
        characters_begun = continuations - np.arange(len(continuations))
        cuts[:, at] = characters + np.searchsorted(characters_begun, characters, "right")
    return cuts


def _on_one_line(names: pa.ChunkedArray) -> pa.ChunkedArray:
    """A line end would end the name, and the rest of it would pass for code."""
    return pc.replace_substring_regex(names.cast(pa.large_string()), r"[\r\n]", " ")
