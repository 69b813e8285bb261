"""Training an ordinary byte-level BPE: split text into words, count them, and merge pairs within them."""
