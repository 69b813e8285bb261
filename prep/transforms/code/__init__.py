"""Source code: fill in the middle (FIM), and repositories as documents.

The transform `fim` decides what happens to each file, and leaves its text alone. So filters, de-duplication
and the hash split see the file as it was written. `prep.encode.fim` rearranges the tokens, and
`prep.shape.repositories` joins those of a repository's files.
"""
