"""The decoder with a downloaded SentencePiece vocabulary."""

from tests.prep.loader.test_decoding import assert_decodes_as_the_library
from tests.support.material import vocabulary


def test_text_and_pieces_are_the_librarys():
    assert_decodes_as_the_library((vocabulary("llama2") / "tokenizer.json").read_bytes())
