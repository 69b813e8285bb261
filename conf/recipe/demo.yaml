# @package _global_
# A first run, on Python's own library and documentation files.
source:
  path: ${python_library:}/**/*.py # The documentation is pydoc_data/topics.py.
  exclude: [site-packages, dist-packages, test, tests, idle_test]
  on_error: skip
split:
  mode: every_nth
  every: 20
output:
  format: llmc
  shard_tokens: 2M
mask:
  enabled: true
execution:
  mode: ray # Inline would be quicker, but the demo also shows that Ray works here.
