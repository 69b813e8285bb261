"""The usual stand-alone script: tiktoken in a pool of two processes, writing llm.c shards.

python tiktoken_script.py INPUT OUTPUT SHARD_TOKENS
"""

import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import tiktoken
from numpy.typing import NDArray

ENCODING = tiktoken.get_encoding("gpt2")


def encode(text: str) -> NDArray[np.uint16]:
    return np.array([ENCODING.eot_token, *ENCODING.encode_ordinary(text)], np.uint16)


def documents(folder: Path) -> Iterator[str]:
    for path in sorted(folder.glob("*.parquet")):
        for batch in pq.ParquetFile(path).iter_batches(1024, columns=["text"]):
            yield from (text for text in batch["text"].to_pylist() if text and text.strip(" \t\n\r\f\v"))


def write(folder: Path, number: int, tokens: NDArray[np.uint16]) -> None:
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(tokens)
    with (folder / f"fineweb_{'train' if number else 'val'}_{number:06}.bin").open("wb") as file:
        file.write(header.data)
        file.write(tokens.data)


def main(source: Path, output: Path, size: int) -> None:
    output.mkdir()
    shard, filled, number = np.empty(size, np.uint16), 0, 0
    with multiprocessing.Pool(2) as pool:
        for tokens in pool.imap(encode, documents(source), chunksize=16):
            while len(taken := tokens[: size - filled]):
                shard[filled : filled + len(taken)] = taken
                tokens, filled = tokens[len(taken) :], filled + len(taken)
                if filled == size:
                    write(output, number, shard)
                    filled, number = 0, number + 1
    if filled:
        write(output, number, shard[:filled])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
