r"""Qwen 3.5: Qwen's rule, with `[\p{L}\p{M}]` in place of `\p{L}`. In its kinds, a mark is a LETTER."""

from prep.tokenizer.kernel.rules.qwen import mark_words

__all__ = ["mark_words"]
