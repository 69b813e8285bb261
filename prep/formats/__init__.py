"""Output formats: how a shard's tokens become the bytes that a trainer reads."""

from prep.formats.datatrove import DATATROVE
from prep.formats.flat import LLMC, NPY, RAW
from prep.formats.format import Format
from prep.formats.megatron import MEGATRON
from prep.formats.olmo import OLMO
from prep.formats.parquet import Parquet

FORMATS: dict[str, Format] = {
    "raw": RAW,
    "llmc": LLMC,
    "npy": NPY,
    "parquet": Parquet(),
    "megatron": MEGATRON,
    "datatrove": DATATROVE,
    "olmo": OLMO,
}
