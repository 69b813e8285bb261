"""Stable names for values, under which finished work is stored and found again."""

import hashlib

import orjson

FINGERPRINT_LENGTH = 32


def fingerprint(*values: object) -> str:
    """Hash JSON-like values and dataclasses to 128 bits, alike in every process and on every machine."""
    return hashlib.sha256(orjson.dumps(values, option=orjson.OPT_SORT_KEYS)).hexdigest()[:FINGERPRINT_LENGTH]
