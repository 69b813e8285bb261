# @package _global_
# WARC, WET or HTML files to GPT-2 tokens: the English pages that pass FineWeb's rules, each only once.
source:
  transforms:
    url: null  # Off. It holds the first place, so that the pages that it blocks are not extracted.
    extract: {}
    language: {keep: [en]}
    gopher_repetition: {}
    gopher_quality: {}
    c4_quality: {}
    fineweb_quality: {}
    pii: {}
dedup:
  mode: minhash
