# @package _global_
# Source code and LLVM IR, by templates, to packed parquet rows for transformers.
source:
  filter:
    drop_blank: false
  template:
    column: source_dataset
    cases:
      sltrans: "<source>\n{source_code}\n</source>\n<llvm_ir>\n{llvm_ir}\n</llvm_ir>"
      stack_llvm: "{llvm_ir}"
    default: "{source_code}"
tokenizer:
  name: bigcode/starcoderbase-1b
  pad: <|pad|>
  padding_side: left
  add_tokens: [<source_to_llvm>, <llvm_to_source>]
pack:
  mode: concat
split:
  mode: rows
output:
  format: parquet
  name: "{split}"
  shard_tokens: null
