"""The transform `classifier`, which scores each document with a fastText or a `transformers` model.

fastText is fast, and runs in the worker like any other transform. With a `transformers` model, the worker
only looks up stored scores and tokenizes (`scoring`), and a service runs the model (`network`).
"""
