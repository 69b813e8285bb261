# @package _global_
# FineWeb to llm.c shards of GPT-2 tokens and the canonical mask, for llm.c and modded-nanogpt.
source:
  dataset: HuggingFaceFW/fineweb
  config: sample-10BT
tokenizer:
  frame: bos
split:
  mode: head
  val_tokens: ${first_set:${output.shard_tokens},100M}
output:
  format: llmc
  name: fineweb_{split}_{number}
  digits: 6
  numbering: continuous
  trainer: [llm.c, modded-nanogpt]
mask:
  enabled: true
