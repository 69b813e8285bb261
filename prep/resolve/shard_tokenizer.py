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
from prep.loader.shard_sets import ShardSet, Vocabulary
from prep.output.manifest import Json
from prep.recipe import SPLITS, SplitName, Stated, TokenizerSettings
from prep.resolve.sources import ResolvedSource, naming_source
from prep.resolve.stored_outputs import SourceOutput
from prep.tokenizer.resolve import resolve_tokenizer
from prep.tokenizer.spec import TokenizerSpec

_FOLDER = "tokenizer"
_FORGEBPE_MODEL = re.compile(r"tok\d+\.model")

log = logging.getLogger(__name__)


def tokenizer_for(
    settings: TokenizerSettings, sources: Sequence[ResolvedSource]
) -> tuple[TokenizerSettings, TokenizerSpec]:
    """Fill in the keys that the user has not set, from the first finished output that the job reads.

    An output whose ids are copied is preferred to one that is decoded.
    """
    stated = {key: value for key, value in vars(settings).items() if _is_stated(key, value)}
    is_named = bool(stated.keys() & {"name", "revision"})
    copied = [output for each in sources if not each.tokenizes for output in each.outputs]
    decoded = [output for each in sources if each.tokenizes for output in each.outputs]
    if not (output := next(iter(copied if is_named else copied + decoded), None)):
        return settings, resolve_tokenizer(settings)
    # An output may come from anyone, so it cannot allow code to run.
    stored = replace(output.manifest.recipe.tokenizer, trust_remote_code=False)
    settings = replace(stored, **stated)
    if is_named:
        return settings, resolve_tokenizer(settings)
    tokenizer = _stored_tokenizer(output, settings, is_unchanged=settings == stored)
    log.info("The tokenizer is that of %s: %s.", output.shown, tokenizer.name or "your own")
    return replace(settings, name=f"{output.shown}/{_FOLDER}"), tokenizer


def _is_stated(key: str, value: object) -> bool:
    return isinstance(value, Stated) or value != getattr(TokenizerSettings, key)


def _stored_tokenizer(output: SourceOutput, settings: TokenizerSettings, is_unchanged: bool) -> TokenizerSpec:
    names = (file.name for file in output.manifest.files if not file.split)
    files = {
        name: output.read(name)
        for name in names
        if name.startswith(f"{_FOLDER}/") or _FORGEBPE_MODEL.fullmatch(name)
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        path = Path(folder, next(filter(_FORGEBPE_MODEL.fullmatch, files), _FOLDER))
        tokenizer = resolve_tokenizer(replace(settings, name=str(path), trust_remote_code=False))
    if is_unchanged:  # What an earlier release has chosen stays, even if this one would choose otherwise.
        frame = output.vocabulary.frame
        tokenizer = replace(tokenizer, before=frame.before, after=frame.after, files=files)
    return replace(tokenizer, name=output.manifest.tokenizer["name"])


def open_shards(
    source: ResolvedSource, settings: TokenizerSettings, tokenizer: TokenizerSpec
) -> ResolvedSource:
    """Refuse shards of another tokenizer, unless they are to be decoded. Open those of another tool."""
    if not (shards := source.shards):
        return source
    with naming_source(source.name):
        for output in () if source.tokenizes else shards.outputs:
            _check(output.shown, output.vocabulary, settings.name, tokenizer)
            if (
                output.manifest.recipe.tokenizer.special_text == "control"
                and tokenizer.special_text == "text"
            ):
                log.warning(
                    "%s was made with tokenizer.special_text=control, and its ids are copied. So an end "
                    "token may stand within a document, although this job has tokenizer.special_text=text. "
                    "To encode such tokens as text, set decode=true for that source.",
                    output.shown,
                )
        if shards.outputs:
            return source
        own = tokenizer
        if name := source.settings.tokenizer:
            own = _resolve_own(TokenizerSettings(name, frame=settings.frame))
            # Its path must not affect the output.
            pinned = replace(source.settings, tokenizer=own.definition.sha256)
            source = replace(source, pipeline=replace(source.pipeline, source=pinned))
        vocabulary = Vocabulary(own.files[SAVED_TOKENIZER], own.id_limit, FrameIds(own.before, own.after))
        if not source.tokenizes:
            _check("source.path", vocabulary, settings.name, tokenizer)
        sets: dict[tuple[str, SplitName], ShardSet] = {}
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


def _check(what: str, vocabulary: Vocabulary, job_name: str | None, tokenizer: TokenizerSpec) -> None:
    if how := _difference(vocabulary.tokenizer_json, tokenizer.files[SAVED_TOKENIZER]):
        raise UserError(
            f"{what} has another tokenizer than this job, whose tokenizer is {job_name}: {how}. Set "
            "source.decode=true to decode the tokens and encode the text again. Without tokenizer.name, "
            "a job takes the tokenizer of its first output."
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
