"""From a tokenizer's name to a `TokenizerSpec`. This runs once, on the driver.

Whatever its origin, a tokenizer is first converted to a `tokenizer.json` and a config. The same code then
works out its added tokens, the tokens that frame each document, and the files to save.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

from prep import storage
from prep.errors import UserError, did_you_mean
from prep.filenames import SAVED_TOKENIZER
from prep.recipe import TokenizerSettings
from prep.tokenizer.byte_level import token_name
from prep.tokenizer.forgebpe.model import Model, to_definition
from prep.tokenizer.origin import remote
from prep.tokenizer.origin.conversion import TiktokenEncoding, forgebpe_json
from prep.tokenizer.origin.files import FoundTokenizer, find_in_file, find_in_folder
from prep.tokenizer.origin.folder import (
    CODE_FILES,
    CONFIG_FILES,
    TOKENIZER_JSON,
    VOCABULARY_FILES,
    TokenizerConfig,
)
from prep.tokenizer.origin.tokenizer_json import TokenizerJson, added_token, read_bytes
from prep.tokenizer.roles import END_OF_TEXT, TokenRoles
from prep.tokenizer.spec import Definition, TokenizerSpec

TIKTOKEN_PREFIX = "tiktoken:"
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?<!\.model)(?<!\.tiktoken)", re.ASCII)
NAME_FORMS = "a Hub id, a folder, a tokenizer's file such as tokenizer.json, or tiktoken:NAME"


def resolve_tokenizer(settings: TokenizerSettings) -> TokenizerSpec:
    name = settings.name
    if not name:
        raise UserError(f"tokenizer.name is empty. Set it to {NAME_FORMS}.")
    path = _local_path(name)
    if HUB_ID.fullmatch(name) and not path.exists():
        return _from_hub(name, settings)
    if settings.revision is not None:
        raise UserError(f"tokenizer.revision is for a Hub id, and {name} is not one. Set it to null.")
    if name.startswith(TIKTOKEN_PREFIX):
        return _from_tiktoken(name, settings)
    if storage.scheme_of(name) in remote.SCHEMES:
        with remote.local_copy(name, with_code=settings.trust_remote_code) as copy:
            return _from_path(copy, name, settings)
    if not path.exists():
        raise UserError(f"tokenizer.name: {_not_here(name)} It takes {NAME_FORMS}.")
    return _from_path(path, name, settings)


def resolve_trained(model_text: bytes, settings: TokenizerSettings) -> TokenizerSpec:
    """Resolve a forgebpe model that is held in memory. The result is the same as for its file."""
    return _from_forgebpe(Model.parse(model_text, "the trained forgebpe model"), settings)


def _from_hub(name: str, settings: TokenizerSettings) -> TokenizerSpec:
    from prep.tokenizer.origin import hub  # Its client takes a while to import.

    try:
        folder = hub.download(name, settings.revision, [TOKENIZER_JSON, *CONFIG_FILES])
    except hub.NotOnHubError as error:
        raise UserError(f"tokenizer.name: {_not_here(name)} {error}") from error
    if not (folder / TOKENIZER_JSON).is_file():
        code = CODE_FILES if settings.trust_remote_code else ()
        hub.download(name, folder.name, VOCABULARY_FILES + code)
    found = find_in_folder(folder, name, trust_remote_code=settings.trust_remote_code)
    return replace(resolve_found(found, settings), name=name, commit=folder.name)


def _from_path(path: Path, name: str, settings: TokenizerSettings) -> TokenizerSpec:
    if path.is_dir():
        return resolve_found(
            find_in_folder(path, name, trust_remote_code=settings.trust_remote_code), settings
        )
    if found := find_in_file(path):
        return resolve_found(found, settings)
    return _from_forgebpe(Model.parse(read_bytes(path), f"tokenizer.name: {path}"), settings)


def _from_tiktoken(name: str, settings: TokenizerSettings) -> TokenizerSpec:
    encoding = TiktokenEncoding.fetch(name.removeprefix(TIKTOKEN_PREFIX))
    spec = resolve_found(FoundTokenizer.of_encoding(encoding, TokenizerConfig()), settings)
    return replace(spec, name=name, special_tokens={**encoding.special_tokens, **spec.special_tokens})


def _from_forgebpe(model: Model, settings: TokenizerSettings) -> TokenizerSpec:
    needs_end = settings.frame in ("eos", "both") or (settings.frame == "bos" and settings.bos is None)
    names_end = bool({END_OF_TEXT, model.vocabulary_size} & {settings.eos, settings.bos})
    wanted = names_end or (needs_end and settings.eos is None)
    tokenizer = forgebpe_json(model, {END_OF_TEXT: model.vocabulary_size} if wanted else {})
    files = {f"tok{model.vocabulary_size}.model": model.serialise()}

    def native(extended: TokenizerJson) -> Definition:
        return to_definition(model, extended.special_ids)

    return resolve_found(
        FoundTokenizer(tokenizer, TokenizerConfig(), native, files, keeps_special_apart=True), settings
    )


def resolve_found(found: FoundTokenizer, settings: TokenizerSettings) -> TokenizerSpec:
    tokenizer = found.tokenizer.with_tokens(map(added_token, _new_tokens(found, settings)))
    roles = TokenRoles(tokenizer, found.config, settings).made_plausible()
    before, after = roles.frame()
    tokenizer_json = tokenizer.serialise()
    changes = roles.names() | {"padding_side": roles.padding_side()}
    native = found.native(tokenizer) if found.native else None
    return TokenizerSpec(
        definition=native or Definition("tokenizers", tokenizer_json),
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
            **found.files,
        },
        template_tokens=found.config.template_tokens,
        processor_template=found.config.processor_template,
    )


def _new_tokens(found: FoundTokenizer, settings: TokenizerSettings) -> list[str]:
    wanted = [("add_tokens", token) for token in settings.add_tokens]
    if settings.pad is not None and TokenRoles(found.tokenizer, found.config, settings).own_pad() is None:
        wanted.insert(0, ("pad", settings.pad))
    for key, token in wanted:
        if not token:
            raise UserError(f"tokenizer.{key} holds an empty token. Remove it, or give its text.")
        if found.keeps_special_apart and token not in found.tokenizer.added_ids:
            names = (token, token_name(token.encode()))
            if any(found.tokenizer.id_of(name) is not None for name in names):
                raise UserError(
                    f"tokenizer.{key}: {token!r} is an ordinary token of this tokenizer, so it cannot be a "
                    "special one too. Choose a different text for it."
                )
    return [token for _, token in wanted]


def _local_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown ~user)


def _not_here(name: str) -> str:
    if "://" in name:
        return f"{name} is a URI, but not a bucket's; copy the tokenizer to this machine first."
    path = _local_path(name)
    neighbours = (other.name for other in path.parent.glob("*"))
    return f"there is no file or folder {name}.{did_you_mean(path.name, neighbours)}"
