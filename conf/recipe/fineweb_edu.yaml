# @package _global_
# 3.2B shuffled tokens of FineWeb-Edu in raw shards, with every hundredth document for validation.
source:
  dataset: HuggingFaceFW/fineweb-edu
  config: CC-MAIN-2014-49
  filter:
    min: {int_score: 3}
    min_characters: 100
shuffle:
  mode: block
split:
  mode: every_nth
budget:
  tokens: 3.2B
