"""GPT-2's spelling of bytes as printable characters, which every byte-level `tokenizer.json` uses."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]

CHARACTERS = [chr(256 + _SHIFTED.index(byte) if byte in _SHIFTED else byte) for byte in range(256)]
"""The character that stands for each byte."""

# Characters that stand for no byte become ones that Latin-1 cannot encode.
_TO_LATIN_1 = dict.fromkeys(_SHIFTED, 0xFFFD) | {ord(spelt): byte for byte, spelt in enumerate(CHARACTERS)}


def spelt_bytes(token: str) -> bytes | None:
    """Return the bytes that a token spells, or None if it has a character that stands for no byte."""
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return None
