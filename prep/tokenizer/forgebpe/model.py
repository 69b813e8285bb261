"""The `.model` file: the line `forgebpe v1`, the vocabulary size, then one `id left right` line a merge."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import orjson

from prep.errors import UserError
from prep.tokenizer.spec import Definition

MAGIC = b"forgebpe v1"
BYTE_IDS = 256
NONE = -1
"""In the arrays of the encoder and the trainer: no token, no position, no pair."""
# Each merge can double a token's length, so a few lines could spell more than any memory holds.
MAX_SPELLED_BYTES = 1 << 25


@dataclass(frozen=True)
class Model:
    merges: tuple[tuple[int, int], ...]
    """The left and right part of each token, from id 256 up. Parts have smaller ids than their token."""

    @property
    def vocabulary_size(self) -> int:
        return BYTE_IDS + len(self.merges)

    @classmethod
    def parse(cls, text: bytes, where: str = "forgebpe model") -> Self:
        """Read a `.model`. An error names `where` and the line."""

        def refuse(line_number: int, problem: str) -> UserError:
            return UserError(
                f"{where}, line {line_number}: {problem}. Mend the line, or train the model again."
            )

        first, second, *rest = [*text.splitlines(), b"", b""]
        if first.strip() != MAGIC:
            raise refuse(1, f"expected '{MAGIC.decode()}', found {_quoted(first)}")
        if not _is_number(second.strip()) or (size := int(second)) < BYTE_IDS:
            raise refuse(2, f"expected a vocabulary size of at least {BYTE_IDS}, found {_quoted(second)}")

        parts: dict[int, tuple[int, int]] = {}
        line_of: dict[int, int] = {}
        for number, line in enumerate(rest, start=3):
            if not (fields := line.split()):
                continue
            if len(fields) != 3 or not all(map(_is_number, fields)):
                raise refuse(number, f"expected the three numbers 'id left right', found {_quoted(line)}")
            token, left, right = map(int, fields)
            if not BYTE_IDS <= token < size:
                raise refuse(number, f"a merge's id must be from {BYTE_IDS} to {size - 1}, not {token}")
            if token in parts:
                raise refuse(number, f"id {token} is already defined on line {line_of[token]}")
            if max(left, right) >= token:
                raise refuse(number, f"the parts of id {token} must have smaller ids, not {max(left, right)}")
            parts[token], line_of[token] = (left, right), number

        lengths, spelled = [1] * BYTE_IDS, 0
        for token in range(BYTE_IDS, size):
            if token not in parts:
                raise refuse(2, f"the vocabulary size is {size}, but no line defines id {token}")
            lengths.append(sum(lengths[part] for part in parts[token]))
            if (spelled := spelled + lengths[token]) > MAX_SPELLED_BYTES:
                raise refuse(line_of[token], f"the tokens up to id {token} spell more than 32 MiB")
        return cls(tuple(parts[token] for token in range(BYTE_IDS, size)))

    def serialise(self) -> bytes:
        merges = (b"%d %d %d" % (token, *parts) for token, parts in enumerate(self.merges, start=BYTE_IDS))
        return b"\n".join([MAGIC, b"%d" % self.vocabulary_size, *merges, b""])

    def spellings(self) -> list[bytes]:
        """Return the bytes of each token, by id. Two ids can spell the same bytes."""
        spellings = [bytes([byte]) for byte in range(BYTE_IDS)]
        for left, right in self.merges:
            spellings.append(spellings[left] + spellings[right])
        return spellings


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
