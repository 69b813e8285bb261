"""Split rules: where words begin. Each module here is named after a rule, and offers `mark_words`.

`mark_words(scan, bounds, ids, bitmap)` sets a bit for each byte that begins a word, in each segment of text.
"""
