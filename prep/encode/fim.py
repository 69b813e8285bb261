"""Encodes source code for `fim`: it cuts files into pieces, and joins the pieces' ids with control ids.

    PSM     PREFIX prefix SUFFIX suffix MIDDLE middle
    SPM     PREFIX SUFFIX suffix MIDDLE prefix middle

A piece is tokenized by itself, and as plain text. A cut is one more offset into the batch's text, so all the
pieces take one call of the engine.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prep.arrays import Flags, Int64s, as_binary, flags, from_binary, offsets_of, one_array, token_counts
from prep.encode.tokenized import Tokenized
from prep.output.manifest import FIM_HOLES
from prep.records import Records
from prep.tokenizer.engine import (
    Encoded,
    Engine,
    UnencodableError,
    as_texts,
    joined_text,
    renumbering,
    split_text,
)
from prep.tokenizer.markup import NO_RANGES, MarkupBatch
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.code.conventions import path_comment
from prep.transforms.code.fim import PATH, REPOSITORY, WITH_HOLE, Holes, ResolvedFim

Ids: TypeAlias = pa.LargeBinaryArray
"""For each file, some ids as uint32."""
LEAD_IN = "\U000f0000"
"""A private-use character, which no vocabulary merges with what follows."""
_NO_IDS = pa.scalar(b"", pa.large_binary())


@dataclass(frozen=True)
class FimEncoder:
    fim: ResolvedFim
    tokenizer: TokenizerSpec
    engine: Engine

    def __call__(self, files: Records) -> Tokenized:
        texts, pieces = one_array(files["text"]), _PieceEncoder(self.engine, self._lead_in, len(files))
        if self.fim.repositories:
            names, paths = one_array(files[REPOSITORY]), one_array(files[PATH])
            encoded, with_hole = self._as_repositories(pieces, texts, names, paths)
            framed = Tokenized.framed(encoded, self.tokenizer)
            return framed._replace(payloads={WITH_HOLE: with_hole, **framed.payloads})
        holes = self.fim.choose_holes(texts, None)
        parts = pieces.encode(texts, [holes.starts, holes.stops], begins_document=True)
        return Tokenized.framed(pieces.result(self._arranged(holes, *parts), holes.is_chosen), self.tokenizer)

    def _as_repositories(
        self, pieces: "_PieceEncoder", texts: pa.LargeStringArray, names: pa.Array, paths: pa.Array
    ) -> tuple[Encoded, Ids]:
        """Encode each file as a repository that has no other. Also return the payload `WITH_HOLE`."""
        style, holes = self.fim.style, self.fim.choose_holes(texts, names)
        line_end = "\n" if style.ends_lines else ""
        header, separator = _NO_IDS, _NO_IDS
        if style.repository_tokens:
            opening, separator = map(self._control, style.repository_tokens)
            header = _join(opening, *pieces.encode(_join_text(names, line_end), []))
        else:
            paths = as_texts(list(map(path_comment, paths.to_pylist())))
        endings = pc.if_else(pc.ends_with(texts, "\n"), "", line_end).cast(pa.large_string())
        files = _join_text(paths, "\n", texts, endings)
        code_starts: Int64s = np.asarray(pc.binary_length(paths)) + 1
        sizes: Int64s = np.asarray(pc.binary_length(files))
        cuts = [np.where(holes.is_chosen, code_starts + each, sizes) for each in (holes.starts, holes.stops)]
        if not self.fim.has_one_hole:
            body = self._arranged(holes, *pieces.encode(files, cuts))
            no_second_version = pa.repeat(_NO_IDS, len(files))
            return pieces.result(_join(header, separator, body), holes.is_chosen), no_second_version

        whole = _join(header, separator, *pieces.encode(files, []))
        # Files that are not chosen are not encoded again.
        files, cuts = pc.if_else(holes.is_chosen, files, ""), [each * holes.is_chosen for each in cuts]
        path_ends = code_starts * holes.is_chosen * (style.holes == "last_file")
        path, *parts = pieces.encode(files, [path_ends, *cuts], is_repeat=True)
        with_hole = _join(
            pc.if_else(holes.is_chosen, separator, _NO_IDS), path, self._arranged(holes, *parts)
        )
        return pieces.result(whole, np.zeros(len(files), np.bool_)), with_hole

    def _arranged(self, holes: Holes, prefix: Ids, middle: Ids, suffix: Ids) -> Ids:
        if not holes.is_chosen.any():
            return prefix
        before_prefix, before_suffix, before_middle = (
            pc.if_else(holes.is_chosen, self._control(token), _NO_IDS) for token in self.fim.style.tokens
        )
        early, late = prefix, _NO_IDS
        if holes.is_spm.any():
            early, late = pc.if_else(holes.is_spm, _NO_IDS, prefix), pc.if_else(holes.is_spm, prefix, _NO_IDS)
        return _join(before_prefix, early, before_suffix, suffix, before_middle, late, middle)

    def _control(self, token: str) -> pa.Scalar:
        return pa.scalar(np.uint32(self.fim.ids[token]).tobytes(), pa.large_binary())

    @cached_property
    def _lead_in(self) -> bytes:
        """SentencePiece and a few others put a space before a text. Inside a file, it would alter the code.

        So a piece is encoded after `LEAD_IN`, whose ids are then cut off. Return those ids, or none if the
        tokenizer adds no space.
        """
        lead_in, word, both = (
            self.engine.encode(as_texts([text])).tokens.tobytes() for text in (LEAD_IN, "a", f"{LEAD_IN}a")
        )
        return lead_in if both != lead_in + word and both.startswith(lead_in) else b""


@dataclass
class _PieceEncoder:
    """Encodes pieces of one batch of files, and adds up the engine's notes for each file."""

    engine: Engine
    lead_in: bytes
    count: int
    notes: dict[str, Int64s] = field(default_factory=dict)
    reference_bytes: int = 0

    def encode(
        self,
        texts: pa.LargeStringArray,
        cuts: list[Int64s],
        begins_document: bool = False,
        is_repeat: bool = False,
    ) -> list[Ids]:
        """Cut each text at these byte offsets. Return the ids of the first pieces, the second, and so on.

        `is_repeat` says that the texts were encoded before, so that their notes must not count twice.
        """
        text, offsets = joined_text(texts)
        width = len(cuts) + 1
        starts = np.column_stack([offsets[:-1], *(offsets[:-1] + each for each in cuts)])
        pieces = split_text(text, np.append(starts, offsets[-1]))
        with renumbering(np.repeat(np.arange(self.count), width)):
            if self.lead_in:
                continues = np.tile([not begins_document] + [True] * len(cuts), self.count)
                ids, encoded = self._encode_after_lead_in(pieces, continues)
            else:
                ids, encoded = self._encode(pieces)
        for name, counts in encoded.notes.items():
            combine = np.maximum if is_repeat else np.add
            self.notes[name] = combine(self.notes.get(name, 0), counts.reshape(-1, width).sum(axis=1))
        self.reference_bytes += encoded.reference_bytes
        return [ids.take(np.arange(at, len(ids), width)) for at in range(width)] if cuts else [ids]

    def _encode(self, pieces: pa.LargeStringArray) -> tuple[Ids, Encoded]:
        text, offsets = joined_text(pieces)
        everything = np.array([0, len(text)]) if len(text) else NO_RANGES
        encoded = self.engine.encode_markup(MarkupBatch(text, offsets, literal=everything, trained=NO_RANGES))
        return as_binary(encoded.tokens, offsets_of(encoded.lengths)), encoded

    def _encode_after_lead_in(self, pieces: pa.LargeStringArray, continues: Flags) -> tuple[Ids, Encoded]:
        lead_ins = pc.if_else(continues, LEAD_IN, "").cast(pa.large_string())
        ids, encoded = self._encode(_join_text(lead_ins, pieces))
        if (is_merged := continues & ~flags(pc.starts_with(ids, self.lead_in))).any():
            raise UnencodableError(
                "the tokenizer puts a space before every text, and cannot encode a piece of this file "
                "without one. Set another seed for fim, or leave the record out with source.filter.",
                int(is_merged.argmax()),
            )
        return pc.if_else(continues, pc.binary_replace_slice(ids, 0, len(self.lead_in), b""), ids), encoded

    def result(self, ids: Ids, has_hole: Flags) -> Encoded:
        tokens = from_binary(ids, np.dtype(np.uint32))
        notes = self.notes | {FIM_HOLES: has_hole.astype(np.int64)}
        return Encoded(tokens, token_counts(ids, tokens.dtype), notes, self.reference_bytes)


def _join(*pieces: Ids | pa.Scalar) -> Ids:
    return pc.binary_join_element_wise(*pieces, _NO_IDS)


def _join_text(*pieces: pa.Array | str) -> pa.LargeStringArray:
    typed = (pa.scalar(each, pa.large_string()) if isinstance(each, str) else each for each in (*pieces, ""))
    return pc.binary_join_element_wise(*typed)
