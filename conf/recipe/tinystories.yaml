# @package _global_
# TinyStories to train.bin and val.bin, with a small forgebpe tokenizer trained on it.
source:
  path: hf://datasets/roneneldan/TinyStories/TinyStoriesV2-GPT4-train.txt
  val_path: hf://datasets/roneneldan/TinyStories/TinyStoriesV2-GPT4-valid.txt
  max_bytes: 100MiB
  val_max_bytes: 5MiB
tokenizer:
  name: null
  frame: none
output:
  format: llmc
  name: "{split}"
  shard_tokens: null
