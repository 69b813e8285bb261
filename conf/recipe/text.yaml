# @package _global_
# Your own files to GPT-2 tokens in raw shards, with no split.
output:
  format: raw
