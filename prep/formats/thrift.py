"""Writes Thrift's compact protocol, in which a parquet file describes its pages and its columns.

A struct is a dict from each field's number to its value. A plain `int` is an i32.
"""

from typing import TypeAlias


class I8(int):
    pass


class I64(int):
    pass


Struct: TypeAlias = "dict[int, Value]"
Value: TypeAlias = "bool | int | str | list[Value] | Struct"

TRUE, FALSE, STOP = 1, 2, b"\0"
TYPE_CODES = {I8: 3, int: 5, I64: 6, str: 8, list: 9, dict: 12}
LONG_LIST = 15
"""From this length on, a list's length follows its first byte instead of being in it."""


def varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first. The highest bit says that another byte follows."""
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*data, number])


def encode(value: Value) -> bytes:
    match value:
        case I8():
            return bytes([value])
        case int():
            return varint(value << 1 ^ value >> 63)  # The sign goes into the lowest bit.
        case str():
            return varint(len(value.encode())) + value.encode()
        case list():
            return _list_header(value) + b"".join(map(encode, value))
        case dict():
            return _fields(value) + STOP


def _list_header(items: list[Value]) -> bytes:
    code = TYPE_CODES[type(items[0]) if items else dict]
    if len(items) < LONG_LIST:
        return bytes([len(items) << 4 | code])
    return bytes([LONG_LIST << 4 | code]) + varint(len(items))


def _fields(struct: Struct) -> bytes:
    """Each field begins with its type, and its number less the last one's, which must be 1 to 15."""
    data, last = bytearray(), 0
    for number, value in sorted(struct.items()):
        if isinstance(value, bool):
            data.append(number - last << 4 | (TRUE if value else FALSE))
        else:
            data.append(number - last << 4 | TYPE_CODES[type(value)])
            data += encode(value)
        last = number
    return bytes(data)
