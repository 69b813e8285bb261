"""One pass over a page before it is parsed. It strips what the extractor never reads, and counts the rest.

About two thirds of a page's bytes are scripts, styles, comments, indentation and attributes such as `href`.
The counts find the few pages that would stall a parser: its time grows with the square of one element's
attributes, of a menu's options and of the different tag names. A clock would stop such a page on one machine
and not on another.
"""

from typing import NamedTuple

import numpy as np

from prep.compiled import compiled, inlined
from prep.transforms.crawl.formatting_elements import FORMATTING, LIST_SHAPE, SCOPES, forget, remember
from prep.transforms.crawl.html_syntax import (
    BANG,
    EQUALS,
    GREATER,
    LESS,
    QUESTION,
    SLASH,
    SPACE,
    Bytes,
    after_spaces,
    after_value,
    begins_comment,
    end_of_comment,
    end_of_raw_text,
    find,
    is_among,
    is_letter,
    name_hash,
    name_hashes,
    read_name,
)

KEPT_ATTRIBUTES = name_hashes(
    "class id style role rel itemprop hidden aria-hidden aria-expanded "
    "data-ad data-advertisement data-text-ad"
)
"""All that resiliparse's rules for the main content read."""
HIDDEN_TEXT = name_hashes("script style textarea title iframe noembed noframes")
"""Their content is not markup, and is no part of the page's text."""
FOREIGN = name_hashes("svg math")
ROOTS = name_hashes("html body")
ANCHOR, OPTION, PRE, TEMPLATE, XMP, PLAINTEXT = map(
    name_hash, ("a", "option", "pre", "template", "xmp", "plaintext")
)
NAME_SLOTS = 16_381
EMPTY_COMMENT = np.frombuffer(b"<!>", np.uint8)
"""It stands for what is left out, so that the text on its two sides does not join into a tag."""
NO_ICON = "\ufdd0"
"""resiliparse takes any character of three bytes that is alone between tags, as in `<a>猫</a>`, for an icon.
So this noncharacter is put after a letter or a currency sign there. Remove it from the extracted text."""
NO_ICON_BYTES = np.frombuffer(NO_ICON.encode(), np.uint8)


class MarkupCounts(NamedTuple):
    tags_and_attributes: int
    attributes: int
    """The most on one element."""
    options: int
    tag_names: int
    """Different ones. Names that share a slot count once."""
    copied_bytes: int
    """An estimate of the memory that copies of formatting elements could take."""


def strip_and_count(html: bytes) -> tuple[bytes, MarkupCounts]:
    out = np.empty(2 * len(html), np.uint8)  # Tags may grow by spaces, and text by NO_ICON.
    size, *counts = _scan(np.frombuffer(html, np.uint8), out)
    return out[:size].tobytes(), MarkupCounts(*counts)


@compiled
def _scan(data: Bytes, out: Bytes) -> tuple[int, int, int, int, int, int]:
    is_seen = np.zeros(NAME_SLOTS, np.bool_)
    formatting = np.empty(LIST_SHAPE, np.int64)
    pieces = most_attributes = root_attributes = options = names = remembered = weight = copied = 0
    open_foreign = open_pres = open_scopes = open_templates = template_start = at = size = 0
    while at < len(data):
        start = find(data, LESS, at)
        size = _copy_text(data[at:start], out, size, open_pres > 0)
        is_end = start + 1 < len(data) and data[start + 1] == SLASH
        name_start = start + 2 if is_end else start + 1
        if not is_letter(data, name_start):
            at, size = _copy_other_than_a_tag(data, start, out, size)
            continue

        tag_start, change = size, -1 if is_end else 1
        name, at = read_name(data, name_start, GREATER)
        size = _copy(out, size, data[start:at])
        at, size, attributes, closes_itself = _copy_attributes(data, at, out, size)
        pieces += attributes + 1
        names += not is_seen[name % NAME_SLOTS]
        is_seen[name % NAME_SLOTS] = True
        if is_among(name, ROOTS):  # A repeated <body> adds its attributes to the first.
            attributes = root_attributes = root_attributes + attributes
        most_attributes = max(most_attributes, attributes)

        if is_among(name, FORMATTING):
            if is_end or name == ANCHOR:  # A link ends the one before it.
                remembered, weight = forget(formatting, remembered, weight, name, open_scopes)
            if not is_end:
                tag = out[tag_start:size]
                remembered, weight = remember(
                    formatting, remembered, weight, name, tag, attributes + 1, open_scopes
                )
            continue
        copied += weight
        if is_among(name, FOREIGN):
            open_foreign = open_foreign if closes_itself else max(0, open_foreign + change)
        elif is_among(name, SCOPES):
            open_scopes = max(0, open_scopes + change)
        elif name == PRE:
            open_pres = max(0, open_pres + change)
        elif is_end:
            if name == TEMPLATE and open_templates:
                open_templates -= 1
                size = size if open_templates else _copy(out, template_start, EMPTY_COMMENT)
        elif closes_itself and open_foreign and (name == TEMPLATE or is_among(name, HIDDEN_TEXT)):
            size = _copy(out, tag_start, EMPTY_COMMENT)  # Only in SVG and MathML does `/>` end an element.
        elif is_among(name, HIDDEN_TEXT):
            at = end_of_raw_text(data, at, name)
        elif name == TEMPLATE:  # Its content is no part of the tree, so its depth could not be checked.
            template_start = template_start if open_templates else tag_start
            open_templates += 1
        elif name in (XMP, PLAINTEXT):  # They show markup as text.
            end = end_of_raw_text(data, at, name) if name == XMP else len(data)
            at, size = end, _copy(out, size, data[at:end])
        elif name == OPTION:
            options += 1
    return template_start if open_templates else size, pieces, most_attributes, options, names, copied


@inlined
def _copy_attributes(data: Bytes, at: int, out: Bytes, size: int) -> tuple[int, int, int, bool]:
    """Copy the rest of a tag. Return both positions, its attributes' count, and whether it ends in `/>`."""
    count, closes_itself = 0, False
    while at < len(data) and data[at] != GREATER:
        closes_itself = data[at] == SLASH
        if closes_itself or data[at] <= SPACE:
            at += 1
            continue
        name, name_end = read_name(data, at, EQUALS)
        end = after_value(data, name_end)
        if is_among(name, KEPT_ATTRIBUTES):
            size = _copy(out, _put(out, size, SPACE), data[at:end])
        at, count = end, count + 1
    if closes_itself:
        size = _put(out, _put(out, size, SPACE), SLASH)
    return at + 1, _copy(out, size, data[at : at + 1]), count, closes_itself


@inlined
def _copy_other_than_a_tag(data: Bytes, start: int, out: Bytes, size: int) -> tuple[int, int]:
    """A `<` may also begin a comment or a declaration such as <!doctype>, or be text."""
    if begins_comment(data, start):
        return end_of_comment(data, start + 4) + 1, _copy(out, size, EMPTY_COMMENT)
    is_declaration = start + 1 < len(data) and data[start + 1] in (BANG, QUESTION, SLASH)
    end = find(data, GREATER, start) + 1 if is_declaration else start + 1
    return end, _copy(out, size, data[start:end])


@inlined
def _copy_text(text: Bytes, out: Bytes, size: int, is_preformatted: bool) -> int:
    first = after_spaces(text, 0)
    if first == len(text) and first and not is_preformatted:
        return _put(out, size, SPACE)
    end = first + 3
    if end <= len(text) and _is_letter_or_currency(text[first:end]) and after_spaces(text, end) == len(text):
        size, text = _copy(out, _copy(out, size, text[:end]), NO_ICON_BYTES), text[end:]
    return _copy(out, size, text)


@inlined
def _is_letter_or_currency(character: Bytes) -> bool:
    """Roughly: all characters of three bytes, except the blocks of symbols and of private use."""
    if character[0] == 0xE2:  # U+2000 to U+2FFF are symbols. Currencies are from U+20A0 to U+20BF.
        return bool(character[1] == 0x82 and character[2] >= 0xA0)
    return bool(0xE0 <= character[0] <= 0xED)


@inlined
def _copy(out: Bytes, size: int, data: Bytes) -> int:
    target = out[size:]
    for at in range(len(data)):
        target[at] = data[at]
    return size + len(data)


@inlined
def _put(out: Bytes, size: int, byte: int) -> int:
    out[size] = byte
    return size + 1
