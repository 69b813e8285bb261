"""The forgebpe encoder: one pass from left to right, with no merging at all.

A row of tokens is a text's encoding exactly if each token, and each two neighbours, are the encoding of their
own bytes. So take the longest token that the text goes on with and that may follow the one before it;
where there is none, take the one before back and try a shorter one. A prefix has one encoding, so no position
is reached twice, and the only memory needed is the output.

The method is the backtracking encoder of GitHub's `bpe` crate (github.com/github/rust-gems).
"""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prep.compiled import compiled, inlined
from prep.tokenizer.engine import Encoded, joined_text
from prep.tokenizer.forgebpe.model import NONE, from_definition
from prep.tokenizer.forgebpe.seams import Seams, build_seams, may_follow
from prep.tokenizer.forgebpe.trie import Trie, build_trie, longest_token
from prep.tokenizer.spec import Definition

Int64s = NDArray[np.int64]


class ForgeEngine:
    def __init__(self, definition: Definition) -> None:
        model, special_tokens = from_definition(definition)
        self._seams = build_seams(model)
        self._trie = build_trie(model, self._seams.reachable)
        self._control_ids = {token.encode(): token_id for token, token_id in special_tokens.items()}

    def encode(self, texts: pa.LargeStringArray, *, control: bool = False) -> Encoded:
        text, offsets = joined_text(texts)
        if not (control and self._control_ids):
            return self._encode_pieces(text, offsets, np.full(len(texts), NONE))
        cuts, control_ids, first_pieces = _cut_at_control_tokens(text, offsets, self._control_ids)
        pieces = self._encode_pieces(text, cuts, control_ids)
        return Encoded(pieces.tokens, np.add.reduceat(pieces.lengths, first_pieces))

    def _encode_pieces(self, text: NDArray[np.uint8], cuts: Int64s, control_ids: Int64s) -> Encoded:
        # Room for a token a byte. Pages that are never written take no memory.
        tokens, lengths = np.empty(len(text), np.uint32), np.empty(len(control_ids), np.int64)
        text.flags.writeable = False  # numba would compile once for each kind of buffer.
        _encode_pieces(self._trie, self._seams, text, cuts, control_ids, tokens, lengths)
        tokens.resize(int(lengths.sum()), refcheck=False)
        return Encoded(tokens, lengths)


def _cut_at_control_tokens(
    text: NDArray[np.uint8], offsets: Int64s, ids: Mapping[bytes, int]
) -> tuple[Int64s, Int64s, Int64s]:
    """Return the bounds of the pieces, each one's control id if it has one, and each document's first."""
    pattern = re.compile(b"|".join(map(re.escape, sorted(ids, key=len, reverse=True))))
    cuts, first_pieces = [0], []
    control_ids: list[int] = []
    for end in offsets[1:].tolist():
        first_pieces.append(len(control_ids))
        for match in pattern.finditer(text.data, cuts[-1], end):
            cuts += match.span()
            control_ids += [NONE, ids[match[0]]]
        cuts.append(end)
        control_ids.append(NONE)
    return np.array(cuts, np.int64), np.array(control_ids, np.int64), np.array(first_pieces, np.int64)


@compiled
def _encode_pieces(
    trie: Trie,
    seams: Seams,
    text: NDArray[np.uint8],
    cuts: Int64s,
    control_ids: Int64s,
    tokens: NDArray[np.uint32],
    lengths: Int64s,
) -> None:
    count = 0
    for piece in range(len(lengths)):
        if control_ids[piece] == NONE:
            own_text = text[cuts[piece] : cuts[piece + 1]]
            lengths[piece] = _encode_text(trie, seams, own_text, tokens[count:])
        else:
            lengths[piece], tokens[count] = 1, control_ids[piece]
        count += lengths[piece]


@inlined
def _encode_text(trie: Trie, seams: Seams, text: NDArray[np.uint8], tokens: NDArray[np.uint32]) -> int:
    count = position = 0
    while position < len(text):
        token = longest_token(trie, text, position)
        while count and not may_follow(seams, tokens[count - 1], token):
            while trie.shorter[token] == NONE:
                count -= 1
                token = tokens[count]
                position -= trie.length[token]
            token = trie.shorter[token]
        tokens[count] = token
        count += 1
        position += trie.length[token]
    return count
