"""datatrove's parquet reader and one of its writers, in this process. Prints the CPU seconds that they took.

python datatrove_text.py INPUT OUTPUT FORMAT COMPRESSION LEVEL [TOKENIZER_JSON]

LEVEL is for JSON Lines. With 0, fsspec chooses it: 9 for gzip, and 10 for zstd by `zstandard`.
"""

import gzip
import sys
import time

import zstandard
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import TokensCounter
from datatrove.pipeline.writers import JsonlWriter, ParquetWriter
from fsspec.compression import register_compression

if __name__ == "__main__":
    source, output, format_name, compression, level, *tokenizer = sys.argv[1:]
    codec = None if compression == "none" else compression
    if format_name == "text_jsonl":
        if codec == "zstd" and int(level):
            compressor = zstandard.ZstdCompressor(level=int(level))
            register_compression("zstd", lambda file, mode: compressor.stream_writer(file), "zst", force=True)
        if codec == "gzip" and int(level):
            register_compression(
                "gzip", lambda file, mode: gzip.GzipFile("", mode + "b", int(level), file), "gz", force=True
            )
        writer = JsonlWriter(output, compression=codec, expand_metadata=True)
    else:
        # As shardmill writes it. These two options are on by default, and cost time.
        plain = {"use_content_defined_chunking": False, "write_page_index": False}
        writer = ParquetWriter(output, compression=codec, expand_metadata=True, **plain)
    counters = [TokensCounter(path, batch_size=500) for path in tokenizer]
    for _ in ParquetReader(source, limit=1)():  # Its libraries are imported at first use.
        pass
    began, documents = time.process_time(), None
    for step in [ParquetReader(source), *counters, writer]:
        documents = step(documents)
    assert sum(1 for _ in documents)
    print(time.process_time() - began)
