"""Drop the merges that no text can bring about.

A converted vocabulary lists every way to cut a token in two: Llama 3 has 280,147 merges for 128,000 tokens.
But wherever a token forms, its symbols merge as they would alone. So we encode each token alone and keep the
merges that happen. The table of pairs halves, and more of it stays in the CPU's cache.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from prep.tokenizer.kernel.pairs import NOTHING
from prep.tokenizer.pipeline import Pipeline

Int64s = NDArray[np.int64]


def without_idle_merges(pipeline: Pipeline) -> Pipeline:
    """Return a pipeline that gives the same ids, in which every token that is made encodes as itself."""
    merges = pipeline.merges
    if len(merges):
        merges = merges[_happen(merges, *_spell_vocabulary(pipeline))]
    ranks = np.unique(merges[:, 3], return_inverse=True)[1]
    return replace(pipeline, merges=np.column_stack([merges[:, :3], ranks]))


def _spell_vocabulary(pipeline: Pipeline) -> tuple[Int64s, Int64s]:
    """Return the first symbols of all tokens, end to end, and the number of each token's."""
    ids, tokens = pipeline.vocabulary, [token for token in pipeline.vocabulary if token]
    if pipeline.rule == "sentencepiece":
        spellings = [token.decode() for token in tokens]
        units = np.frombuffer("".join(spellings).encode("utf-32-le"), "<u4")
        alphabet, numbers = np.unique(units, return_inverse=True)
        unit_ids = [ids.get(chr(unit).encode(), NOTHING) for unit in alphabet.tolist()]
        return np.array(unit_ids)[numbers], np.array([len(each) for each in spellings])
    byte_ids = np.array([ids.get(bytes([byte]), NOTHING) for byte in range(256)])
    return byte_ids[np.frombuffer(b"".join(tokens), np.uint8)], np.array([len(each) for each in tokens])


def _happen(merges: Int64s, symbols: Int64s, sizes: Int64s) -> NDArray[np.bool_]:
    """Merge all words at once, a merge of each at a time. Return whether each merge was made."""
    none = len(merges)
    order = np.argsort(merges[:, 0] << 32 | merges[:, 1])
    keys = merges[order, 0] << 32 | merges[order, 1]
    ranks, happened = np.append(merges[:, 3], merges[:, 3].max() + 1), np.zeros(none, np.bool_)

    def merge_at(places: Int64s) -> Int64s:
        wanted = symbols[places] << 32 | symbols.take(places + 1, mode="clip")
        found = np.searchsorted(keys, wanted).clip(max=none - 1)
        return np.where(keys[found] == wanted, order[found], none)

    rows = merge_at(np.arange(len(symbols)))
    while len(sizes):
        ends = np.cumsum(sizes)
        rows[ends - 1] = none
        places = np.minimum.reduceat(ranks[rows] << 32 | np.arange(len(rows)), ends - sizes) & 0xFFFFFFFF
        merging = rows[places] != none
        places = places[merging]
        happened[rows[places]], symbols[places] = True, merges[rows[places], 2]
        kept = np.repeat(merging, sizes)
        kept[places + 1] = False
        places = np.cumsum(kept)[places] - 1
        symbols, rows, sizes = symbols[kept], rows[kept], sizes[merging] - 1
        changed = np.concatenate([places, (places - 1).clip(min=0)])
        rows[changed] = merge_at(changed)
    return happened
