"""The step before the five, in a job that trains a BPE: workers count words, and the driver merges them."""
