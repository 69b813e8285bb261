# @package _global_
# 2.05B Gemma 3 tokens of FineWeb-Edu in .npy shards, with unigram counts.
source:
  dataset: HuggingFaceFW/fineweb-edu
  config: sample-10BT
  filter:
    drop_blank: false
tokenizer:
  name: google/gemma-3-270m
split:
  mode: head
budget:
  train_tokens: 2.05B
output:
  format: npy
  dtype: uint32
  val_name: val
unigram_counts:
  enabled: true
  length: 262144
