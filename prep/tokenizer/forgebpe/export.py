"""A forgebpe model as a `tokenizer.json` that gives the same ids."""

from collections.abc import Mapping

from prep.tokenizer.forgebpe.model import BYTE_IDS, Model, from_definition
from prep.tokenizer.origin.byte_level_bpe import byte_level_bpe, token_name
from prep.tokenizer.origin.tokenizer_json import TokenizerJson
from prep.tokenizer.spec import Definition


def as_tokenizers(definition: Definition) -> Definition:
    return Definition("tokenizers", tokenizer_json(*from_definition(definition)).serialise())


def tokenizer_json(model: Model, special_tokens: Mapping[str, int]) -> TokenizerJson:
    """A `tokenizer.json` knows a token by its bytes, so it cannot hold two ids that spell the same.

    But those bytes have one encoding, so at most one of the ids can ever come out. Tokens that cannot lose
    their merge, and keep their id under a name that no text has: the byte alphabet has no space.
    """
    names = [token_name(spelling) for spelling in model.spellings()]
    merges = dict(enumerate(model.merges, start=BYTE_IDS))
    if len(set(names)) < len(names):
        from prep.tokenizer.forgebpe.seams import build_seams  # Rarely worth starting numba for.

        for token in (~build_seams(model).reachable).nonzero()[0].tolist():
            names[token] = f"<unreachable {token}>"
            del merges[token]
    return byte_level_bpe(
        vocabulary={name: token for token, name in enumerate(names)},
        merges=((names[left], names[right]) for left, right in merges.values()),
        special_tokens=special_tokens,
        word_pattern=None,
    )
