"""Finding a document in a shard of text."""

import numpy as np

from prep.formats.text import TextFormat
from prep.loader.files import ListedFile


def text_at(format_: TextFormat, shard: ListedFile, offset: int) -> str:
    """Return the document that counts the shard's token `offset`. The shard is read up to there."""
    shard.check_size()
    with shard.decoding():
        for documents in format_.read(shard):
            ends = np.cumsum(np.asarray(documents["token_count"]))
            if (row := int(np.searchsorted(ends, offset, "right"))) < len(ends):
                return str(documents["text"][row].as_py())
            offset -= int(ends.max(initial=0))
    raise shard.damaged("it has been cut off")
