"""Shaping a stream between the encode step and the layout: shuffle, de-duplicate, mix, pack.

Each of these takes parts and leaves new parts in scratch, so nothing after it needs to know. The work is cut
into tasks of bounded size by the data alone, and tasks hand data to each other through scratch.
"""
