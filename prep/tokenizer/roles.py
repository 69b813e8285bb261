"""Which token ends a document, begins it or pads a row, and the frame that follows from that."""

from dataclasses import dataclass

from prep.errors import UserError, did_you_mean
from prep.recipe import TokenizerSettings
from prep.tokenizer.origin.config import Config
from prep.tokenizer.origin.tokenizer_json import TokenizerJson

END_OF_TEXT = "<|endoftext|>"
# Older repositories name no tokens: the defaults of their class in transformers did.
WELL_KNOWN = {
    "eos_token": (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
    "sep_token": ("[SEP]",),
    "cls_token": ("[CLS]",),
    "mask_token": ("<mask>", "[MASK]"),
}


@dataclass(frozen=True)
class Roles:
    tokenizer: TokenizerJson
    config: Config
    settings: TokenizerSettings

    def frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the ids before and after each document."""
        bos, eos = self._boundary("bos"), self._boundary("eos")
        match self.settings.frame:
            case "none":
                return (), ()
            case "tokenizer":
                return self.tokenizer.own_frame()
            case "eos":
                return (), self._demand("eos", eos)
            case "bos":
                return self._demand("bos", eos if bos is None else bos), ()
            case "both":
                return self._demand("bos", bos), self._demand("eos", eos)

    def own_pad(self) -> str | None:
        """Return the pad token that transformers would find. It pays no heed to the model's config."""
        if "pad_token" in self.config.options:
            return self.config.token("pad_token")
        stated = self.tokenizer.padding.get("pad_token")
        return stated if stated in self.tokenizer.added_ids else self._well_known("pad_token")

    def padding_side(self) -> str | None:
        stated = self.config.options.get("padding_side") or self.tokenizer.padding.get("direction")
        return self.settings.padding_side or (str(stated).lower() if stated else None)

    def names(self) -> dict[str, str | None]:
        """Return the token of each role that the config files leave open or the settings change."""
        spelling = {token_id: token for token, token_id in self.tokenizer.added_ids.items()}
        names = {role: self._well_known(role) for role in WELL_KNOWN if role not in self.config.options}
        for key, chosen in (("bos", self.settings.bos), ("eos", self.settings.eos)):
            token_id = self._boundary(key)
            if token_id is not None and (chosen is not None or f"{key}_token" not in self.config.options):
                names[f"{key}_token"] = spelling.get(token_id)
        return names | {"pad_token": self.own_pad() or self.settings.pad}

    def _boundary(self, key: str) -> int | None:
        chosen = self.settings.bos if key == "bos" else self.settings.eos
        if chosen is not None:
            return self._chosen_id(key, chosen)
        role = f"{key}_token"
        if token := self.config.token(role):
            return self.tokenizer.id_of(token)
        # A model with a vocabulary of its own often keeps its architecture's default, an id that it lacks.
        token_id = self.config.model_token_id(role)
        if token_id is not None and self.tokenizer.has_id(token_id):
            return token_id
        token = self._well_known(role)
        return self.tokenizer.id_of(token) if token else None

    def _well_known(self, role: str) -> str | None:
        found = [token for token in WELL_KNOWN.get(role, ()) if token in self.tokenizer.added_ids]
        if not found and role == "eos_token" and self.tokenizer.id_of(END_OF_TEXT) is not None:
            return END_OF_TEXT  # No text is likely to have taught a model this one as an ordinary token.
        return found[0] if len(found) == 1 else None

    def _chosen_id(self, key: str, chosen: int | str) -> int:
        if isinstance(chosen, int):
            if self.tokenizer.has_id(chosen):
                return chosen
            raise UserError(
                f"tokenizer.{key}={chosen}: no token has this id; the largest is "
                f"{self.tokenizer.id_limit - 1}. To make a new token, list it in tokenizer.add_tokens "
                "and name it here."
            )
        token_id = self.tokenizer.id_of(chosen)
        if token_id is None:
            raise UserError(
                f"tokenizer.{key}: {chosen!r} is not a token of this tokenizer."
                f"{did_you_mean(chosen, self.tokenizer.added_ids)} "
                "Give a token or its id, or list a new token in tokenizer.add_tokens too."
            )
        return token_id

    def _demand(self, key: str, token_id: int | None) -> tuple[int]:
        if token_id is None:
            special = list(self.tokenizer.special_ids)
            choices = f" (it has {', '.join(special[:8])}{', ...' * (len(special) > 8)})" if special else ""
            raise UserError(
                f"tokenizer.frame={self.settings.frame} needs the {key.upper()} token, and the tokenizer's "
                f"files name none. Set tokenizer.{key} to a token or an id{choices}, or choose another frame."
            )
        return (token_id,)
