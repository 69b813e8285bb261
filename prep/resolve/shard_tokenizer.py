"""The tokenizer of a job that reads token shards. Ids are only copied where they mean the same."""

import logging
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import orjson

from prep.errors import UserError
from prep.filenames import SAVED_TOKENIZER
from prep.loader.foreign import ForeignShards
from prep.loader.frames import FrameIds
from prep.loader.shard_sets import Vocabulary
from prep.output.manifest import Json
from prep.recipe import SPLITS, TokenizerSettings
from prep.resolve.sources import ResolvedSource, naming_source
from prep.tokenizer.resolve import resolve_tokenizer
from prep.tokenizer.spec import TokenizerSpec

_FORGEBPE_MODEL = re.compile(r"tok\d+\.model")

log = logging.getLogger(__name__)


def tokenizer_for(
    settings: TokenizerSettings, sources: Sequence[ResolvedSource]
) -> tuple[TokenizerSettings, TokenizerSpec]:
    """Unless a tokenizer is named, it is that of the first output whose ids are copied, with its settings."""
    copied = [
        output
        for each in sources
        if each.shards and not each.settings.decode
        for output in each.shards.outputs
    ]
    if not copied or _names_a_tokenizer(settings):
        return settings, resolve_tokenizer(settings)
    output, stored = copied[0], copied[0].manifest.recipe.tokenizer
    changes = {
        key: value for key, value in vars(settings).items() if value != getattr(TokenizerSettings, key)
    }
    settings, about = replace(stored, **changes), output.manifest.tokenizer
    names = [file.name for file in output.manifest.files if not file.split]
    files = {
        name: output.read(name)
        for name in names
        if name.startswith("tokenizer/") or _FORGEBPE_MODEL.fullmatch(name)
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        name = next(filter(_FORGEBPE_MODEL.fullmatch, files), "tokenizer")
        tokenizer = resolve_tokenizer(
            replace(settings, name=str(Path(folder, name)), trust_remote_code=False)
        )
    if (
        settings == stored
    ):  # What an earlier release has chosen stays, even if this one would choose otherwise.
        frame = output.vocabulary.frame
        tokenizer = replace(tokenizer, before=frame.before, after=frame.after, files=files)
    if about["name"] != settings.name:
        log.info("The tokenizer is that of %s: %s.", output.shown, about["name"] or "a local one")
    return settings, replace(tokenizer, name=about["name"])


def with_tokenizer(
    source: ResolvedSource, settings: TokenizerSettings, tokenizer: TokenizerSpec
) -> ResolvedSource:
    """Refuse shards of another tokenizer, unless they are to be decoded. Open those of another tool."""
    if not (shards := source.shards):
        return source
    with naming_source(source.name):
        for output in shards.outputs:
            _check(output.shown, output.vocabulary, source.settings.decode, settings, tokenizer)
        if shards.outputs:
            return source
        own = tokenizer
        if name := source.settings.tokenizer:
            own = _resolve_own(TokenizerSettings(name, frame=settings.frame))
            # Its path must not affect the output.
            pinned = replace(source.settings, tokenizer=own.definition.sha256)
            source = replace(source, pipeline=replace(source.pipeline, source=pinned))
        vocabulary = Vocabulary(own.files[SAVED_TOKENIZER], own.id_limit, FrameIds(own.before, own.after))
        _check("source.tokenizer", vocabulary, source.settings.decode, settings, tokenizer)
        sets = {}
        for split in SPLITS:
            if files := [file for file in source.input.files if file.split == split]:
                found = ForeignShards.find(files, vocabulary, source.settings.max_document_bytes).checked()
                sets |= {(file.name, split): found for file in files}
    return replace(source, shards=replace(shards, sets=sets))


def _resolve_own(settings: TokenizerSettings) -> TokenizerSpec:
    try:
        return resolve_tokenizer(settings)
    except UserError as error:
        raise UserError(str(error).replace("tokenizer.name", "source.tokenizer")) from None


def _names_a_tokenizer(settings: TokenizerSettings) -> bool:
    return (settings.name, settings.revision) != (TokenizerSettings.name, TokenizerSettings.revision)


def _check(
    what: str, vocabulary: Vocabulary, decodes: bool, settings: TokenizerSettings, tokenizer: TokenizerSpec
) -> None:
    is_named = _names_a_tokenizer(settings)
    if (decodes and is_named) or not (
        how := _difference(vocabulary.tokenizer_json, tokenizer.files[SAVED_TOKENIZER])
    ):
        return
    ours = settings.name if is_named else tokenizer.name or "that of the first output"
    if decodes:
        log.warning(
            "The text of %s is encoded with another tokenizer, %s. To choose, set tokenizer.name.", what, ours
        )
        return
    other_remedy = ", or leave tokenizer.name out to keep the output's own" if is_named else ""
    raise UserError(
        f"{what} has another tokenizer than this job, whose tokenizer is {ours}: {how}. Set "
        f"source.decode=true to decode the tokens and encode the text again{other_remedy}."
    )


def _difference(stored_json: bytes, new_json: bytes) -> str | None:
    """Say why the new tokenizer might give other ids for a text. It may have more special tokens."""
    if stored_json == new_json:
        return None
    stored, new = orjson.loads(stored_json), orjson.loads(new_json)
    then, now = (
        {(each["id"], each["content"]): each for each in its.get("added_tokens") or ()}
        for its in (stored, new)
    )
    added = {content for _, content in (*then, *now)}
    if _model(stored, added) != _model(new, added):
        return "the vocabularies differ"
    if changed := [
        *(then.keys() - now.keys()),
        *(key for key in now.keys() - then.keys() if not now[key]["special"]),
    ]:
        return f"only one has the token {min(changed)[1]!r} as id {min(changed)[0]}"
    steps = (step for step in ("normalizer", "pre_tokenizer") if stored.get(step) != new.get(step))
    return next((f"their {step}s differ" for step in steps), None)


def _model(config: Json, added: set[str]) -> tuple[object, object]:
    """Versions of `tokenizers` write merges in two ways, and may list added tokens in the vocabulary too."""
    vocabulary, merges = config["model"]["vocab"], config["model"].get("merges", ())
    if isinstance(vocabulary, dict):
        vocabulary = {name: id_ for name, id_ in vocabulary.items() if name not in added}
    return vocabulary, [each if isinstance(each, str) else " ".join(each) for each in merges]
