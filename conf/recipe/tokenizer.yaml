# @package _global_
# Your own files to a byte-level BPE tokenizer of your own, and no shards.
tokenizer:
  name: null
train_tokenizer:
  kind: bpe
  only: true
  vocabulary_size: 32768
  sample_bytes: null
