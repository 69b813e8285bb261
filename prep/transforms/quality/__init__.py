"""FineWeb's four quality filters, with datatrove's verdicts. Each has a file, and `rules.py` is their base.

Most rules count spaCy's words, and spaCy is slow. So `splitter.py` runs spaCy's rules as compiled code.
"""
