"""A pipeline as the flat arrays that the kernel reads: built once for each tokenizer, and kept on disk."""

from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from prep.arrays import Int64s
from prep.compiled import Arrays, cached_arrays
from prep.tokenizer.characters import (
    kinds_for_rule,
)
from prep.tokenizer.control import ControlTokens
from prep.tokenizer.kernel import bpe_tables, unigram, wordpiece
from prep.tokenizer.kernel.added import build_trie
from prep.tokenizer.kernel.pairs import NOTHING, pair_tables
from prep.tokenizer.kernel.splitting.splitter import build_splitter
from prep.tokenizer.normalizers import library_normalizer
from prep.tokenizer.pipeline import METASPACE, AddedToken, Bpe, Pipeline, Unigram, Unrecognised, WordPiece
from prep.tokenizer.recognition.definition import recognise
from prep.tokenizer.spec import Definition

_MODELS: dict[type, tuple[str, Callable[[Pipeline[Any]], tuple[Arrays, Int64s]]]] = {
    Bpe: ("bpe", bpe_tables.build_tables),
    Unigram: ("unigram", unigram.build_tables),
    WordPiece: ("wordpiece", wordpiece.build_tables),
}
"""For each kind of model, the module that runs it and the function that builds its tables."""


def load_tables(definition: Definition) -> Arrays:
    """Return a tokenizer's tables, from disk if they are there. Raise `Unrecognised` if it is unsupported."""

    def build() -> Arrays:
        try:
            return _build(recognise(definition), definition.kind)
        except Unrecognised as reason:
            # This is cached too: reading a large file to refuse it takes a second.
            return {"refusal": np.array(str(reason))}

    tables = cached_arrays(__name__, definition.kind, definition.sha256, build)
    if "refusal" in tables:
        raise Unrecognised(str(tables["refusal"]))
    return tables


def _build(pipeline: Pipeline[Any], library: str) -> Arrays:
    _check_sizes(pipeline)
    model, build_tables = _MODELS[type(pipeline.model)]
    model_tables, reachable = build_tables(pipeline)
    unknown_id = pipeline.model.unknown_id
    special = [token.id for token in pipeline.added if token.special and token.id != unknown_id]
    control = set(ControlTokens.among(pipeline.added).ids.values())
    return {
        "model": np.array(model),
        "rule": np.array(pipeline.rule),
        "prefix": np.array(pipeline.prefix),
        "kinds": kinds_for_rule(pipeline.rule, library),
        "normalizers": np.frombuffer(orjson.dumps(pipeline.normalizers), np.uint8),
        # The special ids that ordinary text can produce. Where there are none, we need not look.
        "control_ids": np.intersect1d(special, reachable).astype(np.int64),
        "forgeable_ids": np.intersect1d(list(control - {unknown_id}), reachable).astype(np.int64),
        "added": np.array([token.content for token in pipeline.added], np.str_),
        **_trie("raw", pipeline, control, normalized=False),
        **_trie("normalized", pipeline, control, normalized=True),
        **(build_splitter(pipeline, library) if pipeline.rule == "regex" else {}),
        **_optional_tables(),
        **model_tables,
    }


def _optional_tables() -> Arrays:
    """Return the tables that a model may leave out, as empty ones."""
    return {
        "sizes": np.zeros(0, np.uint32),
        "lost_bytes": np.zeros(0, np.uint8),
        "words.ids": np.zeros(0, np.int64),
        "ascii_joinable": np.zeros(0, np.uint8),
        **pair_tables("joinable", []),
    }


def _check_sizes(pipeline: Pipeline[Any]) -> None:
    largest_id = max(
        [*pipeline.model.vocabulary.values(), *(token.id for token in pipeline.added)], default=0
    )
    added_bytes = sum(len(token.content.encode()) + 3 for token in pipeline.added)
    if max(largest_id, added_bytes) >= NOTHING:
        raise Unrecognised("Its vocabulary is too large for the kernel's tables.")


def _trie(name: str, pipeline: Pipeline[Any], control_ids: set[int], *, normalized: bool) -> Arrays:
    """`normalized` tokens are matched after the normalizer has run, so their text is normalized too."""
    metaspace = normalized and pipeline.replaces_spaces
    normalize = library_normalizer(pipeline.normalizers) if normalized and pipeline.normalizers else str

    def text_of(token: AddedToken) -> str:
        if not (text := normalize(token.content)):
            raise Unrecognised("Its normalizer removes all the text of an added token.")
        if metaspace:
            prefix = METASPACE if pipeline.prefix == "always" else ""
            return prefix + text.replace(" ", METASPACE)
        return text

    tokens = [(text_of(token), token) for token in pipeline.added if token.normalized == normalized]
    if len(dict(tokens)) < len(tokens):
        raise Unrecognised("Two of its added tokens normalize to the same text.")
    edges, nodes, first_bytes = build_trie(tokens, control_ids, metaspace=metaspace)
    # Whether to search at all, without and with `control`.
    needed = np.array([any(not token.special for _, token in tokens), bool(tokens)])
    arrays: Arrays = {f"{name}.nodes": nodes, f"{name}.first_bytes": first_bytes, f"{name}.needed": needed}
    return arrays | pair_tables(name, edges)
