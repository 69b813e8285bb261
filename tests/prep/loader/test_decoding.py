import numpy as np
import orjson
import pyarrow as pa
import pytest
from tokenizers import Tokenizer

from prep.loader.decoding import Decoder
from tests.support.material import GPT2, hub_file

TEXT = (
    "  Don't panic:\n\tthe café's 日本語 🦙🦙, \N{REPLACEMENT CHARACTER} and </s> <|endoftext|> [SEP] too. "
)


def assert_decodes_as_the_library(data):
    tokenizer, decoder = Tokenizer.from_buffer(data), Decoder(data)
    ids = tokenizer.encode(TEXT).ids
    expected = tokenizer.decode(ids, skip_special_tokens=False)
    assert decoder.decode(ids) == expected
    documents = [ids, [], ids[:-9], ids[:1]]
    stored = pa.array([np.array(each, np.uint32).tobytes() for each in documents], pa.large_binary())
    assert decoder.decode_many(stored, "uint32").to_pylist() == list(map(decoder.decode, documents))
    pieces = list(decoder.pieces(ids))
    assert "".join(piece.text for piece in pieces) == expected
    assert [id_ for piece in pieces for id_ in piece.ids] == ids
    assert len(pieces) > len(ids) / 2


@pytest.mark.parametrize("name", [GPT2, "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_text_and_pieces_are_the_librarys(name):
    assert_decodes_as_the_library(hub_file(name).read_bytes())


def test_merges_need_not_come_last():
    stated = orjson.loads(hub_file(GPT2).read_bytes())
    decoder = Decoder(orjson.dumps(stated, option=orjson.OPT_SORT_KEYS))
    assert decoder.decode([15496, 995, 50256]) == "Hello world<|endoftext|>"
