"""Splitting by any sequence of pre-tokenizers, for a tokenizer that has no split rule.

Every step is a regular expression and what to do with its matches. `syntax` parses it, `members` asks the
reference library which characters each of its sets holds, `automaton` turns it into a table, and `splitter`
runs the tables. `spelling` then writes the words as the model needs them.
"""
