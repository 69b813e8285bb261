"""Plain text in the encoder: a document is tokenized whole, unless `source.template` has given it pieces."""

import numpy as np
import pyarrow as pa

from prep.arrays import Tokens, flags, offsets_of, one_array
from prep.encode.tokenized import Tokenized
from prep.records import TEXT, Records
from prep.tokenizer.engine import Encoded, Engine, renumbering
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.template import PIECES


def tokenize_plain_text(documents: Records, tokenizer: TokenizerSpec, engine: Engine) -> Tokenized:
    if PIECES in documents.column_names:
        encoded = _encode_with_special_tokens(documents, tokenizer, engine)
    else:
        encoded = engine.encode(one_array(documents["text"]), control=tokenizer.special_text == "control")
    if TEXT in documents.column_names:  # A text output stores no ids, and only counts them.
        lengths = encoded.lengths + len(tokenizer.before) + len(tokenizer.after)
        return Tokenized(lengths, {}, {}, encoded.notes, encoded.reference_bytes)
    return Tokenized.framed(encoded, tokenizer)


def _encode_with_special_tokens(documents: Records, tokenizer: TokenizerSpec, engine: Engine) -> Encoded:
    """For a template that contains special tokens: see `SpecialTokenPieces`.

    Literal ranges, as conversations have, would give other ids under a tokenizer with a prefix space.
    """
    encoded, pieces = engine.encode(one_array(documents["text"]), control=True), documents[PIECES]
    if pieces.null_count == len(pieces):
        return encoded

    def encode_piece(number: int, piece: str) -> Tokens:
        if number % 2:
            return np.array([tokenizer.special_tokens[piece]], np.uint32)
        return engine.encode(pa.array([piece], pa.large_string())).tokens

    ids = np.split(encoded.tokens, offsets_of(encoded.lengths)[1:-1])
    for at in np.flatnonzero(flags(pieces.is_valid())).tolist():
        with renumbering([at]):
            ids[at] = np.concatenate([encode_piece(*each) for each in enumerate(pieces[at].as_py())])
    lengths = np.array([len(each) for each in ids])
    return Encoded(np.concatenate(ids), lengths, encoded.notes, encoded.reference_bytes)
