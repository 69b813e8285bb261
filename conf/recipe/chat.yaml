# @package _global_
# Conversations to parquet with input_ids, attention_mask and labels, by the tokenizer's own chat template.
source:
  transforms:
    chat: {}
output:
  format: parquet
