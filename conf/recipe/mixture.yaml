# @package _global_
# An example mixture: 1B tokens of educational web text, Wikipedia and stories, without duplicates.
mixture:
  web:
    weight: 80
    dataset: HuggingFaceFW/fineweb-edu
    config: sample-10BT
    filter:
      min: {int_score: 3}
  wikipedia:
    weight: 15
    dataset: wikimedia/wikipedia
    config: 20231101.en
    template:
      default: "{title}\n\n{text}"
  stories:
    weight: 5
    max_passes: 4
    path: hf://datasets/roneneldan/TinyStories/TinyStoriesV2-GPT4-train.txt
shuffle:
  mode: block
dedup:
  mode: exact
split:
  mode: hash
  fraction: 0.005
budget:
  train_tokens: 1B
