# @package _global_
# Source code to tokens for fill-in-the-middle training, in the convention that the tokenizer's vocabulary has.
source:
  separator: "\uFFFF\uFFFE\uFFFF"  # Not characters, so no file is cut. Code may well contain <|endoftext|>.
  transforms:
    fim: {}
tokenizer:
  name: Qwen/Qwen2.5-Coder-1.5B
