"""Markup for the engines' tests, and the comparison of two engines' results."""

import numpy as np

from prep.tokenizer.engine import as_texts, joined_text
from prep.tokenizer.markup import MarkupBatch


def markup_of(*documents):
    """Each document is a list of pieces: a text, or "literal", "trained" or "literal trained" with a text."""
    texts, ranges, at = [], {"literal": [], "trained": []}, 0
    for pieces in documents:
        texts.append("")
        for piece in pieces:
            kinds, text = ("", piece) if isinstance(piece, str) else piece
            for kind in kinds.split() if text else ():
                ranges[kind] += [at, at + len(text.encode())]
            texts[-1] += text
            at += len(text.encode())
    return MarkupBatch(*joined_text(as_texts(texts)), *(np.array(each, np.int64) for each in ranges.values()))


def with_random_ranges(texts, chance, most_cuts=5):
    def pieces(text):
        cuts = sorted(chance.randint(0, len(text)) for _ in range(chance.randint(0, most_cuts)))
        kinds = ["", "literal", "trained", "literal trained"]
        return [(chance.choice(kinds), text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    return markup_of(*map(pieces, texts))


def assert_same(markup, ours, theirs):
    def by_document(encoded):
        pairs = np.column_stack([encoded.tokens, encoded.loss_mask])
        return [each.tolist() for each in np.split(pairs, np.cumsum(encoded.lengths))[:-1]]

    for number, (one, other) in enumerate(zip(by_document(ours), by_document(theirs), strict=True)):
        if one != other:
            document = markup.select(np.array([number]))
            assert one == other, (document.text.tobytes(), document.literal, document.trained)
    assert {name: list(counts) for name, counts in ours.notes.items()} == {
        name: list(counts) for name, counts in theirs.notes.items()
    }
