"""Recognise a tokenizer's whole pipeline, and restate it as the plain data of `pipeline.py`.

Nothing is guessed: a step or an option that is not listed here raises `Unrecognised`.
"""
