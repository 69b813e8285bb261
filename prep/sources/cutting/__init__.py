"""Cutting text into records, from any offset.

A record belongs to the slice in which its first byte lies, so a reader skips the end of the previous
slice's last record, and reads past its own end to finish its last one.
"""
