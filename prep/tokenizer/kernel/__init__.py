"""The fast engine for BPE tokenizers. `engine.py` shows its four passes on one screen."""
