"""What tests/fuzz/readers.py has found."""

import struct

import pyarrow as pa
import pytest

from prep.errors import UserError
from tests.support.inputs import as_arrow, as_parquet, read_texts, table_of, write


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_corrupt_size_in_arrow_is_no_memory_error(tmp_path, new):
    data = as_arrow(table_of(["a" * 12345]), new, compression="lz4")
    frame = b"\x04\x22\x4d\x18"
    spoilt = data.replace(struct.pack("<q", 12345) + frame, struct.pack("<q", 1 << 60) + frame)
    with pytest.raises(UserError, match=r"a\.arrow is corrupt"):
        read_texts(write(tmp_path / "a.arrow", spoilt))


def test_a_wrong_description_of_a_parquet_chunk_does_not_abort_the_process(tmp_path):
    two_counts, one_count = b"\x19\x26\x00\x06", b"\x19\x16\x80\x06"  # Of definition levels, in Thrift.
    before, _, after = as_parquet(table_of(list("abcdefghi"))).rpartition(two_counts)
    with pytest.raises(UserError, match=r"a\.parquet is cut off, corrupt.* histogram"):
        read_texts(write(tmp_path / "a.parquet", before + one_count + after))
