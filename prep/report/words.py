"""Reasons and notes, for people."""

NOTES = {
    "lone_surrogates": "{} halves of surrogate pairs in the JSON became U+FFFD.",
    "control_ids_in_text": "The tokenizer gave {} control ids for text that spells them.",
    "bytes_without_token": "The tokenizer has no token for {} bytes of the text, and dropped them.",
}
REASONS = {
    "blank": "Nothing but white space",
    "null_text": "The text is null",
    "no_tokens": "The tokenizer gave no token",
    "too_short": "Under filter.min_characters",
    "too_long": "Over filter.max_characters",
    "no_template": "No template fits the record",
    "missing_field": "A field of the template is null",
    "duplicate": "An earlier document has the same text",
    "over_budget": "The budget was already full",
    "partial_row": "In a split's last, partial row",
    "invalid_utf8": "Not in the stated encoding; see skipped.jsonl",
    "normalizer_failed": "normalize.function failed; see skipped.jsonl",
}
COLUMN_REASONS = {
    "_missing": "{} has no value",
    "_too_low": "{} is under filter.min",
    "_too_high": "{} is over filter.max",
    "_not_listed": "{} is not in filter.one_of",
    "_excluded": "{} is in filter.none_of",
}


def note(name: str, times: int) -> str:
    return NOTES.get(name, f"{name}: {{}}").format(f"{times:,}")


def explanation(reason: str) -> str:
    """Every other reason is a reader's fault, and those records are listed."""
    by_column = (
        words.format(reason.removesuffix(ending))
        for ending, words in COLUMN_REASONS.items()
        if reason.endswith(ending)
    )
    return REASONS.get(reason) or next(by_column, "Could not be read; see skipped.jsonl")
