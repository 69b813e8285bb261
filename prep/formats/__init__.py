"""Output formats: how tokens or text become the bytes of a shard, and how they are read back.

To add a format, write a subclass of `TokenFormat` or `TextFormat` in a file of its own, and list it here.
"""

from prep.formats.datatrove import Datatrove
from prep.formats.flat import Llmc, Npy, Raw
from prep.formats.format import TokenFormat
from prep.formats.litdata import Litdata
from prep.formats.megatron import Megatron
from prep.formats.megatron_bridge import MegatronBridge
from prep.formats.olmo import Olmo
from prep.formats.parquet import Parquet
from prep.formats.text import TextFormat, TextJsonl, TextParquet
from prep.formats.trl import Trl
from prep.recipe import OutputSettings

FORMATS: dict[str, TokenFormat | TextFormat] = {
    "raw": Raw(),
    "llmc": Llmc(),
    "npy": Npy(),
    "parquet": Parquet(),
    "megatron": Megatron(),
    "datatrove": Datatrove(),
    "olmo": Olmo(),
    "litdata": Litdata(),
    "trl": Trl(),
    "megatron_bridge": MegatronBridge(),
    "text_jsonl": TextJsonl(),
    "text_parquet": TextParquet(),
}


def format_of(output: OutputSettings) -> TokenFormat | TextFormat:
    return FORMATS[output.format].with_compression(output.compression)


def text_format(output: OutputSettings) -> TextFormat | None:
    """Return the format if it holds text, and None if it holds tokens."""
    return found if isinstance(found := format_of(output), TextFormat) else None
