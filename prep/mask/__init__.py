"""The canonical mask: a bit for each pair of tokens that a BPE tokenizer never emits side by side.

A trainer takes those out of the softmax, which can only lower the loss. A wrong bit would make the loss
infinite, so a bit is set only if it holds in every context: the two tokens would have merged across their
seam (`clashes`), and the split rule cannot put a word boundary there (`seams`).

The method is from modded-nanogpt's pull request 350, after arXiv 2506.07956. Importing this needs no torch.
"""

from prep.filenames import CANONICAL_MASK
from prep.mask.background import BackgroundMask
from prep.mask.build import build_mask, check_mask, write_mask
from prep.mask.gpt2 import GPT2_WRONG_BITS
from prep.mask.load import load_mask
from prep.mask.logits import apply_mask
from prep.mask.pairs import first_forbidden

__all__ = [
    "CANONICAL_MASK",
    "GPT2_WRONG_BITS",
    "BackgroundMask",
    "apply_mask",
    "build_mask",
    "check_mask",
    "first_forbidden",
    "load_mask",
    "write_mask",
]
