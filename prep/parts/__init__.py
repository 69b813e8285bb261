"""The encode step: a block becomes parts in scratch, and the driver gets a small receipt for each."""
