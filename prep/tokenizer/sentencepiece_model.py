"""A SentencePiece model, run by its own library. No `tokenizer.json` gives exactly the same ids."""

import base64
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import orjson

from prep.arrays import Int64s
from prep.tokenizer.control import ControlTokens
from prep.tokenizer.cuts import SafeCuts
from prep.tokenizer.engine import UInt8s, UInt32s
from prep.tokenizer.markup import LocatedTokens, byte_offsets, is_literal
from prep.tokenizer.pipeline import AddedToken
from prep.tokenizer.spec import Definition

# The values of two enums in SentencePiece's schema.
BPE = 2
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4


def parse(model: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2 as schema

    return schema.ModelProto.FromString(model)  # type: ignore[attr-defined]


def sentencepiece_definition(model: bytes, added_tokens: Iterable[dict[str, Any]]) -> Definition:
    content = {"model": base64.b64encode(model).decode(), "added_tokens": list(added_tokens)}
    return Definition("sentencepiece", orjson.dumps(content))


class SentencePiece:
    """Added tokens that the model cannot give are cut out first. The model encodes each run between them."""

    def __init__(self, data: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        stated = orjson.loads(data)
        model, added = base64.b64decode(stated["model"]), stated["added_tokens"]
        self._processor, self._model = SentencePieceProcessor(model_proto=model), parse(model)
        pieces = self._model.pieces
        new = [token for token in added if token["id"] >= len(pieces)]
        own = [token for token in added if token["id"] < len(pieces) and token["special"]]
        self._added = {token["content"]: token for token in added}
        self._cut_at = {
            False: _any_of(token for token in new if not token["special"]),
            True: _any_of(new + [token for token in own if pieces[token["id"]].type != USER_DEFINED]),
        }
        self.control_ids: Collection[int] = {token["id"] for token in own} - {self._processor.unk_id()}
        self.lost_bytes: Collection[int] = ()
        control = ControlTokens.among(
            AddedToken(each["content"], each["id"], each["special"]) for each in added
        )
        self._control = set(control.ids.values())

    def encode(self, text: str, control: bool) -> UInt32s:
        pattern = self._cut_at[control]
        runs = pattern.split(text) if pattern else [text]
        tokens: list[dict[str, Any]] = [{}, *(self._added[content] for content in runs[1::2]), {}]
        ids: list[int] = []
        for before, run, after in zip(tokens, runs[::2], tokens[1:], strict=False):
            run = run.lstrip() if before.get("rstrip") else run
            ids += self._processor.encode(run.rstrip() if after.get("lstrip") else run)
            ids += [after["id"]] if after else []
        return np.array(ids, np.uint32)

    def encode_markup(self, text: UInt8s, literal: Int64s) -> LocatedTokens:
        whole, places = text.tobytes().decode(), byte_offsets(text).tolist()
        pattern, rows, done = self._cut_at[True], list[tuple[int, int, int]](), 0
        unescaped = 0

        def add_run(start: int, stop: int) -> None:
            nonlocal unescaped
            for id_, first, last in self._locate(whole[start:stop]):
                # A piece that stands for no text of its own belongs to the character after it.
                row = id_, places[start] + first, places[start] + max(last, first + 1)
                is_control = id_ in self._control and id_ != self._processor.unk_id()
                unescaped += is_control and is_literal(literal, *row[1:])
                rows.append(row)

        for match in pattern.finditer(whole) if pattern else ():
            token, (start, stop) = self._added[match[0]], match.span()
            if token["id"] in self._control and is_literal(literal, places[start], places[stop]):
                continue
            while token.get("lstrip") and start > done and whole[start - 1].isspace():
                start -= 1
            while token.get("rstrip") and stop < len(whole) and whole[stop].isspace():
                stop += 1
            add_run(done, start)
            rows.append((token["id"], places[start], places[stop]))
            done = stop
        add_run(done, len(whole))
        ids, starts, stops = np.array(rows, np.int64).reshape(-1, 3).T
        return LocatedTokens(ids.astype(np.uint32), starts, stops, unescaped)

    def _locate(self, run: str) -> list[tuple[int, int, int]]:
        """Return each piece's id, and its start and stop in bytes."""
        pieces = self._processor.encode_as_proto(run).pieces
        return [(piece.id, piece.begin, piece.end) for piece in pieces]

    def safe_cuts(self) -> SafeCuts:
        is_bpe = self._model.trainer_spec.model_type == BPE
        pieces = [piece.piece for piece in self._model.pieces] if is_bpe else []
        return SafeCuts.of_sentencepiece(self._processor.normalize, pieces, self._added)


def _any_of(tokens: Iterable[dict[str, Any]]) -> re.Pattern[str] | None:
    """Match the leftmost token, and of those the longest."""
    choices = [
        (r"(?<!\w){}(?!\w)" if token["single_word"] else "{}").format(re.escape(token["content"]))
        for token in sorted(tokens, key=lambda token: -len(token["content"]))
    ]
    return re.compile(f"({'|'.join(choices)})") if choices else None
