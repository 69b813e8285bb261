"""Tiny fastText models, trained on the spot."""

import os
import subprocess
import sys

# In a process of its own: with one thread fastText fills only a tenth of a new matrix, and takes the rest
# to be zeros. With this variable, glibc clears all memory that it hands out.
_ZEROED = {"MALLOC_PERTURB_": "255"}
_TRAIN = """
import sys, fasttext
lines, path = sys.argv[1:]
sizes = {"dim": 16, "minn": 2, "maxn": 3, "bucket": 4000}
model = fasttext.train_supervised(lines, epoch=30, lr=1, thread=1, verbose=0, **sizes)
if path.endswith(".ftz"):
    model.quantize(qnorm=True, cutoff=300)
model.save_model(path)
"""


def train(path, examples):
    """Train on pairs of a label and a text. A path that ends in .ftz gets a quantized model."""
    lines = path.with_suffix(".txt")
    lines.write_text("".join(f"__label__{label} {text}\n" for label, text in examples))
    subprocess.run([sys.executable, "-c", _TRAIN, lines, path], env=os.environ | _ZEROED, check=True)
    return path
