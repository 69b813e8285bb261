"""Reading a finished output, wherever it lies. Only `windows` needs torch.

What `prep` exports from here, as docs/training.md describes it, is public. The rest may change.
"""
