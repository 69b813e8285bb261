"""`tokenizer.name=null`: trains a forgebpe tokenizer on the start of the job's own input."""

import hashlib
import logging
from collections.abc import Iterator

import pyarrow as pa

from prep import storage
from prep.fingerprint import fingerprint
from prep.output.manifest import Manifest
from prep.recipe import Recipe
from prep.resolve.sources import ResolvedSource
from prep.sources import readers
from prep.sources.blocks import Block
from prep.sources.cutting import without_cut_character
from prep.sources.files import Slice, SourceFile
from prep.sources.pin import first_bytes
from prep.tokenizer.forgebpe.trainer import train
from prep.tokenizer.resolve import resolve_trained
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.pipeline import TransformPipeline, naming_record

log = logging.getLogger(__name__)


def trained_tokenizer(recipe: Recipe, source: ResolvedSource, output_uri: str) -> tuple[TokenizerSpec, str]:
    """Return the tokenizer, and a fingerprint of what it was trained on. A model in the output is reused."""
    size = recipe.train_tokenizer.vocabulary_size
    files = [file for file in source.input.files if file.split == "train"]
    sample = list(_sample(files, source.pipeline, recipe.train_tokenizer.sample_bytes or 0))
    trained_on = fingerprint(size, [hashlib.sha256(text).hexdigest() for text in sample])
    model = _stored_model(output_uri, f"tok{size}.model", trained_on)
    if model is None:
        log.info("Training a tokenizer of %s ids on %s bytes.", f"{size:,}", f"{sum(map(len, sample)):,}")
        model = train(pa.array(sample, pa.large_string()), size).serialise()
    return resolve_trained(model, recipe.tokenizer), trained_on


def _sample(files: list[SourceFile], pipeline: TransformPipeline, room: int) -> Iterator[bytes]:
    """Yield the documents of the input's first bytes. In plain text, separators count towards those."""
    if all(file.format == "text" for file in files):
        files = list(first_bytes(files, room, "max_bytes"))
    pipeline.needs.check_this_machine()
    transform = pipeline.load()
    pieces = map(Slice.whole, files)
    batches = ((piece, batch) for piece in pieces for batch in readers.read(piece, pipeline.request))
    for piece, batch in batches:
        with naming_record(Block(0, (piece,)), batch.records, pipeline.source):
            records = transform(batch.records)
        for text in records["text"].filter(records["reason"].is_null()).cast(pa.large_binary()).to_pylist():
            yield without_cut_character(text[:room])
            if (room := room - len(text)) <= 0:
                return


def _stored_model(output_uri: str, name: str, trained_on: str) -> bytes | None:
    manifest = Manifest.find(output_uri)
    if not manifest or manifest.damage() or manifest.tokenizer.get("trained_on") != trained_on:
        return None
    model = storage.read_if_present(storage.join(output_uri, name)) or b""
    digest = hashlib.sha256(model).hexdigest()
    return model if any((file.name, file.sha256) == (name, digest) for file in manifest.files) else None
