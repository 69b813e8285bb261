"""Jobs with `fim` and the byte tokenizer, and the files that their tokens hold."""

import numpy as np

from tests.support.code import ADD_STARCODERS, library_files
from tests.support.jobs import END

FIM = "source.transforms.fim"
CODE = ("recipe=code", ADD_STARCODERS)
PRE, SUF, MID = range(END + 1, END + 4)
TEXTS = [each["content"] for each in library_files()]


def parts_of(output, split="train"):
    """With the byte tokenizer: each document's text, or its three pieces as they are stored."""
    tokens = np.array(output.tokens(split))
    for ids in np.split(tokens, np.flatnonzero(tokens == END) + 1)[:-1]:
        marks = np.flatnonzero(ids > END)
        assert ids[marks].tolist() in ([], [PRE, SUF, MID])
        pieces = [each[each < END].astype(np.uint8).tobytes().decode() for each in np.split(ids, marks)]
        yield tuple(pieces[1:]) or pieces[0]


def files_of(output, split="train"):
    """Undo the rearrangement. In SPM order the first piece is empty, and the last begins with the prefix."""
    return [
        each if isinstance(each, str) else each[0] + each[2] + each[1] for each in parts_of(output, split)
    ]
