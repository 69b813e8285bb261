"""The `.model` file: the line `forgebpe v1`, the vocabulary size, then a line `id left right` per merge."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import orjson

from prep.errors import UserError
from prep.tokenizer.spec import Definition

MAGIC = b"forgebpe v1"
BYTE_IDS = 256
NONE = -1
"""In the encoder's arrays: no token."""
# Each merge can double a token's length, so a few lines could describe more than fits in memory.
MAX_VOCABULARY_BYTES = 1 << 25


@dataclass(frozen=True)
class Model:
    merges: tuple[tuple[int, int], ...]
    """The left and right half of each token, from id 256 up. The halves have smaller ids than their token."""

    @property
    def vocabulary_size(self) -> int:
        return BYTE_IDS + len(self.merges)

    @classmethod
    def parse(cls, text: bytes, where: str = "forgebpe model") -> Self:
        """Read a `.model`. An error names `where` and the line."""

        def refuse(line_number: int, problem: str) -> UserError:
            remedy = "Fix the line, or train the model again."
            return UserError(f"{where}, line {line_number}: {problem}. {remedy}")

        first, second, *rest = [*text.splitlines(), b"", b""]
        if first.strip() != MAGIC:
            raise refuse(1, f"expected '{MAGIC.decode()}', found {_quoted(first)}")
        if not _is_number(second.strip()) or (size := int(second)) < BYTE_IDS:
            raise refuse(2, f"expected a vocabulary size of at least {BYTE_IDS}, found {_quoted(second)}")

        halves: dict[int, tuple[int, int]] = {}
        line_of: dict[int, int] = {}
        for number, line in enumerate(rest, start=3):
            if not (fields := line.split()):
                continue
            if len(fields) != 3 or not all(map(_is_number, fields)):
                raise refuse(number, f"expected the three numbers 'id left right', found {_quoted(line)}")
            token, left, right = map(int, fields)
            if not BYTE_IDS <= token < size:
                raise refuse(number, f"a merge's id must be from {BYTE_IDS} to {size - 1}, not {token}")
            if token in halves:
                raise refuse(number, f"id {token} is already defined on line {line_of[token]}")
            if max(left, right) >= token:
                raise refuse(number, f"id {token} must be made of smaller ids, not {max(left, right)}")
            halves[token], line_of[token] = (left, right), number

        lengths, total = [1] * BYTE_IDS, 0
        for token in range(BYTE_IDS, size):
            if token not in halves:
                raise refuse(2, f"the vocabulary size is {size}, but no line defines id {token}")
            lengths.append(sum(lengths[half] for half in halves[token]))
            if (total := total + lengths[token]) > MAX_VOCABULARY_BYTES:
                raise refuse(line_of[token], f"the tokens up to id {token} total more than 32 MiB")
        return cls(tuple(halves[token] for token in range(BYTE_IDS, size)))

    def serialise(self) -> bytes:
        merges = (b"%d %d %d" % (token, *halves) for token, halves in enumerate(self.merges, start=BYTE_IDS))
        return b"\n".join([MAGIC, b"%d" % self.vocabulary_size, *merges, b""])

    def token_bytes(self) -> list[bytes]:
        """Return the bytes of each token, by id. Two ids can have the same bytes."""
        token_bytes = [bytes([byte]) for byte in range(BYTE_IDS)]
        for left, right in self.merges:
            token_bytes.append(token_bytes[left] + token_bytes[right])
        return token_bytes


def to_definition(model: Model, special_tokens: Mapping[str, int]) -> Definition:
    last_line = orjson.dumps(dict(special_tokens)) if special_tokens else b""
    return Definition("forgebpe", model.serialise() + last_line)


def from_definition(definition: Definition) -> tuple[Model, dict[str, int]]:
    text, brace, rest = definition.data.partition(b"{")
    return Model.parse(text), orjson.loads(brace + rest) if brace else {}


def _is_number(field: bytes) -> bool:
    return field.isdigit() and len(field) < 10


def _quoted(line: bytes) -> str:
    return repr(line[:40].decode(errors="replace")) if line else "nothing"
