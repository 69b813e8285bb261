"""The plan step: sort the receipts, never the tokens.

The parts' tokens, end to end, are one virtual stream. The ledger routes it to the splits and ends it at the
budget; then each split is cut into shards, and a shard is a list of spans of parts.
"""
