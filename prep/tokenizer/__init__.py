"""Tokenizers: found and pinned once on the driver, then loaded into an engine by each worker."""
