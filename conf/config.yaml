# Every key, with its default; docs/reference/configuration.md says what each does.
# A recipe (conf/recipe/) changes a few of them, and the command line changes any.
defaults:
  - _self_
  - recipe: text
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

source:
  path: null
  val_path: null
  exclude: []
  dataset: null
  config: null
  split: train
  revision: null
  format: auto
  encoding: utf-8
  csv_quotes: doubled
  field: null
  decode: false
  tokenizer: null
  text_column: text
  id_column: null
  separator: <|endoftext|>
  max_bytes: null
  val_max_bytes: null
  block_bytes: 16MiB
  max_document_bytes: 256MiB
  on_error: fail
  max_skipped_share: 0.5
  filter:
    drop_blank: true
    min_characters: null
    max_characters: null
    min_tokens: null
    max_tokens: null
    min: {}
    max: {}
    one_of: {}
    none_of: {}
  normalize:
    line_ends: false
    control_characters: false
    unicode: null
    white_space: false
    function: null
  template:
    column: null
    cases: {}
    default: null
  transforms: null

mixture: {}

after: []

tokenizer:
  name: openai-community/gpt2
  revision: null
  eos: null
  bos: null
  frame: eos
  special_text: text
  pad: null
  padding_side: null
  add_tokens: []
  trust_remote_code: false
  engine: auto

train_tokenizer:
  vocabulary_size: 4096
  sample_bytes: 10MiB
  kind: forgebpe
  split: gpt2
  special_tokens: ["<|endoftext|>"]
  min_count: 1
  max_token_bytes: null
  only: false

shuffle:
  mode: none
  seed: 42

dedup:
  mode: none
  ngram: 5
  bands: 14
  rows: 8

split:
  mode: none
  every: 100
  val_tokens: 10M
  fraction: 0
  seed: 42
  column: null

budget:
  tokens: null
  train_tokens: null
  on_short: warn

pack:
  mode: none
  length: null

output:
  uri: null
  dated: false
  format: raw
  compression: zstd
  dtype: auto
  shard_tokens: 100M
  name: "{split}_{number}"
  val_name: null
  digits: 3
  numbering: by_split
  dropped: none
  overwrite: false
  trainer: []

unigram_counts:
  enabled: false
  length: null

mask:
  enabled: false
  size: null
  device: auto
  gpu_wait_seconds: 900

scratch:
  uri: null
  keep: false

scores:
  uri: null

push:
  dataset: null
  private: true

execution:
  mode: auto
  workers: null
  force: false
  check_shards: true

# Hydra is to leave no folder and no log of its own.
hydra:
  output_subdir: null
  job:
    chdir: false
