"""A resolved tokenizer: plain data that is sent to the workers, so that none of them calls the Hub.

This module is separate, and imports only the standard library, because most packages import it.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class Definition:
    """Everything that decides a text's ids, including added tokens, in the form that its library uses.

    - `tokenizers`: a `tokenizer.json`.
    - `tiktoken`: JSON with the encoding's `name`, `pattern`, `special_tokens` (text to id) and `ranks`
      (a token's bytes in base64 to its id).
    - `forgebpe`: the text of a `.model`, then, if it has special tokens, a line of JSON (text to id).
    - `sentencepiece`: JSON with the `model` in base64, and `added_tokens` as in a `tokenizer.json`.
    """

    kind: Literal["tokenizers", "tiktoken", "forgebpe", "sentencepiece"]
    data: bytes = field(repr=False)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class TokenizerSpec:
    definition: Definition
    name: str | None
    """The Hub id or `tiktoken:` name. None for a file or folder, whose path must not affect the output."""
    id_limit: int
    """One more than the largest id, including `before` and `after`. Vocabularies can have gaps."""
    before: tuple[int, ...]
    """The ids that precede each document."""
    after: tuple[int, ...]
    """The ids that follow each document."""
    special_tokens: Mapping[str, int]
    """The id of each special token, by its text."""
    special_text: Literal["text", "control"]
    """Whether a special token's text inside a document is encoded as ordinary text or as that token."""
    max_length: int | None
    """The `model_max_length` of the tokenizer's config, if it states one."""
    files: Mapping[str, bytes] = field(repr=False)
    """What to store with the output, by name relative to it, such as `tokenizer/tokenizer.json`."""
    commit: str | None = None
    """The commit that the files came from, if they came from the Hub."""
    pad: int = 0
    """What fills a row: the pad token, or else the one that ends or begins a document."""
    template_tokens: Mapping[str, str] = field(default_factory=dict)
    """`eos_token` and the like, as a chat template gets them. The job's settings do not change these."""
    processor_template: bytes | None = field(default=None, repr=False)
    """The `chat_template.json` in which older models for images keep their template. It is not in `files`."""
