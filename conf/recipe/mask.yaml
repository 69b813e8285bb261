# @package _global_
# A tokenizer's canonical mask alone, with no input.
tokenizer:
  frame: none
mask:
  enabled: true
