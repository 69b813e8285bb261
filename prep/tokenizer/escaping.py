"""Markup through `tokenizers`, which can match its added tokens everywhere or nowhere, but not by position.

Encoding the runs between control tokens one by one would not do: a run's ids depend on whether it is the
first, and on whether its neighbours strip white space. So each control token that is meant is replaced by an
alias, and the text goes through a twin of the tokenizer, which matches the aliases and no control token.
"""

import secrets
from functools import cached_property
from typing import Any

import numpy as np

from prep.arrays import Flags, Int64s
from prep.tokenizer.control import ControlTokens
from prep.tokenizer.engine import UInt8s
from prep.tokenizer.markup import LocatedTokens, byte_offsets, is_literal, overlaps
from prep.tokenizer.pipeline import METASPACE, AddedToken


class EscapingTokenizer:
    def __init__(self, tokenizer: Any, unknown_id: int | None) -> None:
        self._tokenizer, self._unknown_id = tokenizer, unknown_id
        self._added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
        added = (AddedToken(token.content, id_, token.special) for id_, token in self._added.items())
        control = list(ControlTokens.among(added).ids.values())
        self._is_control: Flags = np.zeros(max(control, default=0) + 2, np.bool_)
        self._is_control[control] = True
        # No id depends on this. It is random only so that no document can contain an alias.
        self._secret = _in_braille(secrets.token_hex(12))
        normalizer = tokenizer.normalizer
        self._adds_a_prefix = bool(normalizer) and not normalizer.normalize_str(self._secret).startswith(
            self._secret
        )

    def encode(self, text: UInt8s, literal: Int64s) -> LocatedTokens:
        self._tokenizer.encode_special_tokens = False
        tokens = _located(self._tokenizer.encode(text.tobytes().decode(), add_special_tokens=False), text)
        found = np.flatnonzero(self._is_control.take(tokens.ids, mode="clip"))
        if not overlaps(literal, tokens.starts[found], tokens.stops[found]).any():
            return tokens
        meant = []
        for position in found.tolist():
            id_ = int(tokens.ids[position])
            start, stop = self._own_text(tokens, position, text)
            is_unknown = (
                id_ == self._unknown_id and text[start:stop].tobytes().decode() != self._added[id_].content
            )
            if not is_unknown and not is_literal(literal, start, stop):
                meant.append((id_, start, stop))
        return self._encode_with_aliases(text, literal, meant)

    def _own_text(self, tokens: LocatedTokens, position: int, text: UInt8s) -> tuple[int, int]:
        """Return a token's range, without the white space that it has taken from its neighbours."""
        token, start = self._added[int(tokens.ids[position])], int(tokens.starts[position])
        written = text[start : tokens.stops[position]].tobytes().decode()
        taken, own = written.replace(METASPACE, " "), token.content.replace(METASPACE, " ")
        if own not in taken:  # It is written in a form that the normalizer changes.
            own = taken.strip() or taken
        at = taken.index(own)
        if token.normalized and self._adds_a_prefix and f" {own}" in taken:
            # Such a token matches only after a space. If that space is the text's, its alias needs it too.
            is_the_prefix = at == 0 and self._follows_the_prefix(tokens, position)
            at = 0 if is_the_prefix else taken.index(f" {own}") + 1
        start += len(written[:at].encode())
        return start, start + len(written[at : at + len(own)].encode())

    def _follows_the_prefix(self, tokens: LocatedTokens, position: int) -> bool:
        """The normalizer adds its prefix at the start, and after each added token that it does not see."""
        if not position:
            return True
        before = self._added.get(int(tokens.ids[position - 1]))
        return before is not None and not before.normalized

    def _encode_with_aliases(
        self, text: UInt8s, literal: Int64s, meant: list[tuple[int, int, int]]
    ) -> LocatedTokens:
        aliased = bytearray()
        old, new = [0], [0]  # The same places in the text, and in the text with aliases.
        for id_, start, stop in meant:
            aliased += text[old[-1] : start].tobytes() + self._alias(id_).encode()
            old.append(stop)
            new.append(len(aliased))
        aliased += text[old[-1] :].tobytes()
        encoding = self._twin.encode(aliased.decode(), add_special_tokens=False)
        ids, starts, stops, _ = _located(encoding, np.frombuffer(aliased, np.uint8))
        shifts = np.subtract(old, new)
        starts, stops = (each + shifts[np.searchsorted(new, each, "right") - 1] for each in (starts, stops))

        is_alias = np.array([self._secret in token for token in encoding.tokens], np.bool_)
        if is_alias.sum() != len(meant):
            raise ValueError("the text of its control tokens cannot be kept apart from the tokens")
        ids[is_alias] = [id_ for id_, _, _ in meant]
        from_model = self._is_control.take(ids, mode="clip") & ~is_alias & (ids != self._unknown_id)
        unescaped = overlaps(literal, starts[from_model], stops[from_model])
        return LocatedTokens(ids, starts, stops, int(unescaped.sum()))

    @cached_property
    def _twin(self) -> Any:
        """It shares the model, so it takes little time and memory."""
        import tokenizers

        twin = tokenizers.Tokenizer(self._tokenizer.model)
        for step in ("normalizer", "pre_tokenizer"):
            if (found := getattr(self._tokenizer, step)) is not None:
                setattr(twin, step, found)
        twin.encode_special_tokens = True
        copies, aliases = [], []
        for id_, token in self._added.items():
            flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": token.normalized}
            is_control = bool(self._is_control.take(id_, mode="clip"))
            copies.append(
                tokenizers.AddedToken(
                    token.content, single_word=token.single_word, special=is_control, **flags
                )
            )
            if is_control:
                aliases.append(tokenizers.AddedToken(self._alias(id_), **flags))
        twin.add_tokens(copies + aliases)
        if any(twin.token_to_id(token.content) != id_ for id_, token in self._added.items()):
            raise ValueError("its added tokens get other ids when they are added again")
        return twin

    def _alias(self, id_: int) -> str:
        return self._secret + _in_braille(f"{id_}.")


def _in_braille(text: str) -> str:
    """No normalizer changes these characters, and no added token is likely to match among them."""
    return "".join(chr(0x2800 + byte) for byte in text.encode())


def _located(encoding: Any, text: UInt8s) -> LocatedTokens:
    starts, stops = byte_offsets(text)[np.array(encoding.offsets, np.int64).reshape(-1, 2).T]
    return LocatedTokens(np.array(encoding.ids, np.uint32), starts, stops)
