"""From a tokenizer's name to a `TokenizerSpec`. This runs once, on the driver.

Whatever its origin, a tokenizer is first put as a `tokenizer.json` and a config. Added tokens, the frame and
the files to save are then worked out in one way for all.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from prep.errors import UserError, did_you_mean
from prep.filenames import SAVED_TOKENIZER
from prep.recipe import TokenizerSettings
from prep.tokenizer.forgebpe import export
from prep.tokenizer.forgebpe.model import Model, to_definition
from prep.tokenizer.origin.byte_level_bpe import token_name
from prep.tokenizer.origin.config import CONFIG_FILES, Config
from prep.tokenizer.origin.folder import CODE_FILES, TOKENIZER_JSON, VOCABULARY_FILES, read_file, read_folder
from prep.tokenizer.origin.json_file import read_bytes
from prep.tokenizer.origin.tokenizer_json import TokenizerJson, added_token
from prep.tokenizer.roles import END_OF_TEXT, Roles
from prep.tokenizer.spec import Definition, TokenizerSpec

TIKTOKEN_PREFIX = "tiktoken:"
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?<!\.model)", re.ASCII)
NAME_FORMS = "a Hub id, a folder, a tokenizer.json, tiktoken:NAME or a forgebpe .model"
# A SentencePiece model is a protocol buffer whose first field is a piece, whose first field is its text.
SENTENCEPIECE_START = re.compile(rb"\n.\n", re.DOTALL)


@dataclass(frozen=True)
class _Found:
    tokenizer: TokenizerJson
    config: Config
    native: Callable[[Mapping[str, int]], Definition] | None = None
    """Given the special tokens, makes the definition of a tokenizer whose own form is no `tokenizer.json`."""


def resolve_tokenizer(settings: TokenizerSettings) -> TokenizerSpec:
    name = settings.name
    if not name:
        raise UserError(f"tokenizer.name is empty. Set it to {NAME_FORMS}.")
    path = _local_path(name)
    if HUB_ID.fullmatch(name) and not path.exists():
        return _from_hub(name, settings)
    if settings.revision is not None:
        raise UserError(f"tokenizer.revision is for a Hub id, and {name} is none. Set it to null.")
    if name.startswith(TIKTOKEN_PREFIX):
        return _from_tiktoken(name, settings)
    if path.is_dir():
        return _spec(_Found(*read_folder(path, name, trust_remote_code=settings.trust_remote_code)), settings)
    if not path.exists():
        raise UserError(f"tokenizer.name: {_not_here(name)} It takes {NAME_FORMS}.")
    if path.suffix.lower() == ".model":
        return _from_forgebpe(_read_model(path), settings)
    return _spec(_Found(*read_file(path)), settings)


def resolve_trained(model_text: bytes, settings: TokenizerSettings) -> TokenizerSpec:
    """Resolve a forgebpe model that lies in no file, with the same result as if it did."""
    return _from_forgebpe(Model.parse(model_text, "the trained forgebpe model"), settings)


def _from_hub(name: str, settings: TokenizerSettings) -> TokenizerSpec:
    from prep.tokenizer.origin import hub  # Its client takes a while to import.

    try:
        folder = hub.download(name, settings.revision, [TOKENIZER_JSON, *CONFIG_FILES])
    except hub.NotOnHubError as error:
        raise UserError(f"tokenizer.name: {_not_here(name)} {error}") from error
    if not (folder / TOKENIZER_JSON).is_file():
        hub.download(name, folder.name, VOCABULARY_FILES + CODE_FILES * settings.trust_remote_code)
    found = _Found(*read_folder(folder, name, trust_remote_code=settings.trust_remote_code))
    return replace(_spec(found, settings), name=name, commit=folder.name)


def _from_tiktoken(name: str, settings: TokenizerSettings) -> TokenizerSpec:
    from prep.tokenizer.origin.tiktoken_encoding import TiktokenEncoding

    encoding = TiktokenEncoding.fetch(name.removeprefix(TIKTOKEN_PREFIX))
    spec = _spec(_Found(encoding.tokenizer_json(), Config(), encoding.definition), settings)
    return replace(spec, name=name, special_tokens={**encoding.special_tokens, **spec.special_tokens})


def _from_forgebpe(model: Model, settings: TokenizerSettings) -> TokenizerSpec:
    needs_end = settings.frame in ("eos", "both") or (settings.frame == "bos" and settings.bos is None)
    names_end = bool({END_OF_TEXT, model.vocabulary_size} & {settings.eos, settings.bos})
    wanted = names_end or (needs_end and settings.eos is None)
    tokenizer = export.tokenizer_json(model, {END_OF_TEXT: model.vocabulary_size} if wanted else {})
    spec = _spec(_Found(tokenizer, Config(), partial(to_definition, model)), settings)
    return replace(spec, files={**spec.files, f"tok{model.vocabulary_size}.model": model.serialise()})


def _spec(found: _Found, settings: TokenizerSettings) -> TokenizerSpec:
    tokenizer = found.tokenizer.with_tokens(map(added_token, _new_tokens(found, settings)))
    roles = Roles(tokenizer, found.config, settings)
    before, after = roles.frame()
    tokenizer_json = tokenizer.serialise()
    changes = roles.names() | {"padding_side": roles.padding_side()}
    return TokenizerSpec(
        definition=(
            found.native(tokenizer.special_ids) if found.native else Definition("tokenizers", tokenizer_json)
        ),
        name=None,
        id_limit=max(tokenizer.id_limit, 1 + max(before + after, default=0)),
        before=before,
        after=after,
        special_tokens=tokenizer.special_ids,
        special_text=settings.special_text,
        max_length=found.config.max_length,
        pad=tokenizer.added_ids.get(changes["pad_token"] or "", (*reversed(after), *before, 0)[0]),
        files={
            SAVED_TOKENIZER: tokenizer_json,
            "tokenizer/tokenizer_config.json": found.config.saved(changes, tokenizer, settings.add_tokens),
        },
    )


def _new_tokens(found: _Found, settings: TokenizerSettings) -> list[str]:
    wanted = [("add_tokens", token) for token in settings.add_tokens]
    if settings.pad is not None and Roles(found.tokenizer, found.config, settings).own_pad() is None:
        wanted.insert(0, ("pad", settings.pad))
    for key, token in wanted:
        if not token:
            raise UserError(f"tokenizer.{key} holds an empty token. Remove it, or spell it out.")
        if found.native and token not in found.tokenizer.added_ids:
            spellings = (token, token_name(token.encode()))
            if any(found.tokenizer.id_of(spelling) is not None for spelling in spellings):
                raise UserError(
                    f"tokenizer.{key}: {token!r} is an ordinary token of this tokenizer, so it cannot be a "
                    "special one too. Choose another spelling."
                )
    return [token for _, token in wanted]


def _read_model(path: Path) -> Model:
    text = read_bytes(path)
    if SENTENCEPIECE_START.match(text):
        raise UserError(
            f"tokenizer.name: {path} is a SentencePiece model, not a forgebpe one. Name the folder or the "
            "Hub repository that holds it with its tokenizer.json or tokenizer_config.json."
        )
    return Model.parse(text, f"tokenizer.name: {path}")


def _local_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown ~user)


def _not_here(name: str) -> str:
    if "://" in name:
        return f"{name} is a URI; copy the tokenizer to this machine first."
    path = _local_path(name)
    neighbours = (other.name for other in path.parent.glob("*"))
    return f"there is no file or folder {name}.{did_you_mean(path.name, neighbours)}"
