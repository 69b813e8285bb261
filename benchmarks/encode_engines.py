"""The engines that `benchmarks.encode` times. Each runs in a process of its own, which is this module.

It needs only NumPy and the engine, since tokenizers 1 cannot share an environment with the rest. Each engine
gets its input ready-made in the form that suits it best, and the clock stops before its output is converted.

An engine is three functions: one prepares a batch, one encodes it, and one gives each document's ids.
"""

import functools
import json
import sys
import time
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np


def shardmill(file):
    import pyarrow as pa

    from prep.tokenizer.load import load_engine, prepare_engine
    from prep.tokenizer.spec import Definition

    definition = Definition("tokenizers", file.read_bytes())
    engine = load_engine(definition, prepare_engine(definition, "auto"))

    def prepare(text, offsets):
        return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))

    encode = functools.partial(engine.encode, control=True)
    return prepare, encode, lambda encoded: by_lengths(encoded.tokens, encoded.lengths)


def gigatoken(file):
    import awkward as ak
    from gigatoken import Tokenizer

    def prepare(text, offsets):
        content = ak.contents.NumpyArray(text, parameters={"__array__": "byte"})
        index = ak.index.Index64(offsets)
        return ak.Array(ak.contents.ListOffsetArray(index, content, parameters={"__array__": "bytestring"}))

    encode = functools.partial(Tokenizer.from_json(file.read_bytes()).encode_batch, parallel=False)
    return prepare, encode, lambda ids: by_lengths(ak.to_numpy(ak.flatten(ids)), ak.to_numpy(ak.num(ids)))


def fastokens(file):
    from fastokens import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    return strings, tokenizer.encode_batch_flat, by_offsets


def splintr(file):
    from splintr import from_json

    # Its flat call always adds the post-processor's tokens, so `benchmarks.encode` gives it a file with none.
    return strings, from_json(str(file)).encode_batch_flat, by_offsets


def tokie(file):
    from tokie import Tokenizer

    encode = functools.partial(Tokenizer.from_json(str(file)).encode_batch_flat, add_special_tokens=False)
    return strings, encode, lambda flat: by_lengths(*flat)


def nanotoken(file):
    from nanotoken import Tokenizer

    tokenizer = Tokenizer.from_json(file.read_bytes()).backend
    encode = functools.partial(tokenizer.encode_batch, add_special_tokens=False, parallel=False)
    return byte_strings, encode, by_offsets


def tokenizers_1(file):
    from tokenizers import Tokenizer

    pipeline = Tokenizer.from_file(file).compile()
    encode = functools.partial(pipeline.encode_batch, add_special_tokens=False, padding=None, truncation=None)
    return strings, encode, ids_of_encodings


# The last two gain nothing from the text that they have seen, so they are loaded once and timed briefly.


@functools.lru_cache(1)
def tokenizers(file):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    return strings, functools.partial(tokenizer.encode_batch_fast, add_special_tokens=False), ids_of_encodings


@functools.lru_cache(1)
def tiktoken(file):
    from tiktoken import Encoding

    from prep.tokenizer.pipeline import PATTERNS
    from prep.tokenizer.recognition.definition import recognise_bpe
    from prep.tokenizer.spec import Definition

    pipeline = recognise_bpe(Definition("tokenizers", file.read_bytes()))
    pattern, ranks = PATTERNS[pipeline.rule][-1], dict(pipeline.model.vocabulary)
    specials = {token.content: token.id for token in pipeline.added}
    encoding = Encoding(file.stem, pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    encode = functools.partial(encoding.encode_to_numpy, allowed_special="all", disallowed_special=())
    return strings, lambda texts: [encode(text) for text in texts], list


ENGINES = {
    "shardmill": shardmill,
    "gigatoken": gigatoken,
    "fastokens": fastokens,
    "splintr-rs": splintr,
    "tokie": tokie,
    "nanotoken": nanotoken,
    "tokenizers 1": tokenizers_1,
    "tiktoken": tiktoken,
    "tokenizers": tokenizers,
}


def byte_strings(text, offsets):
    return [text[start:end].tobytes() for start, end in pairwise(offsets.tolist())]


def strings(text, offsets):
    return [each.decode() for each in byte_strings(text, offsets)]


def by_lengths(ids, lengths):
    return np.split(ids, np.cumsum(lengths, dtype=np.int64)[:-1])


def by_offsets(flat):
    return by_lengths(np.frombuffer(flat[0], np.uint32), np.diff(np.frombuffer(flat[1], np.int64)))


def ids_of_encodings(encodings):
    return [encoding.ids for encoding in encodings]


def checksum(ids):
    return zlib.crc32(np.ascontiguousarray(ids, np.uint32))


def one_pass(engine, tokenizer, texts, batch_bytes, most_seconds, compare):
    """Encode with a new engine. Return each batch's bytes and CPU time, and each document's checksum."""
    prepare, encode, by_document = ENGINES[engine](Path(tokenizer))
    text, offsets = np.load(f"{texts}.text.npy"), np.load(f"{texts}.offsets.npy")
    cuts = np.unique([*np.searchsorted(offsets, np.arange(0, offsets[-1], batch_bytes)), len(offsets) - 1])
    sizes, seconds, checksums = [], [], []
    for first, last in pairwise(cuts):
        batch = prepare(text[offsets[first] : offsets[last]], offsets[first : last + 1] - offsets[first])
        began = time.process_time()
        encoded = encode(batch)
        seconds.append(time.process_time() - began)
        sizes.append(int(offsets[last] - offsets[first]))
        if compare:
            checksums += map(checksum, by_document(encoded))
        del encoded
        if sum(seconds) > most_seconds:
            break
    return {"bytes": sizes, "seconds": seconds, "whole": sum(sizes) == len(text), "checksums": checksums}


if __name__ == "__main__":
    for request in sys.stdin:
        try:
            result = one_pass(**json.loads(request))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A Rust library's panic is no `Exception`.
            result = {"refusal": repr(error)}
        print(json.dumps(result), flush=True)
