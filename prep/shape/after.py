"""`after` as the driver sees it: a document that an earlier output holds is not used again.

`earlier` reads those outputs, and `used_keys` has the tasks that compare. The only hashes on the driver are
those of the few documents that were cut.
"""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import orjson

from prep.fingerprint import fingerprint
from prep.formats import text_format
from prep.formats.foreign import FOREIGN_FORMATS
from prep.loader.files import ListedFiles
from prep.loader.frames import FrameIds
from prep.loader.originals import FROM_OUTPUT
from prep.loader.tokenizer import stored_definition
from prep.parts.receipt import Receipt
from prep.parts.volume import Usage
from prep.parts.workspace import Workspace
from prep.recipe import Recipe
from prep.records import USED_BEFORE
from prep.shape import used_keys
from prep.shape.cut_documents import CutDocument
from prep.shape.dedup import KEY_BYTES, corpus_filter, group_parts, task_count
from prep.shape.document_ids import cut_lengths
from prep.shape.earlier import TOKENIZER_FILES, KeyReader, UsedOutput
from prep.shape.exchange import SUFFIX, Exchange, exchange_room
from prep.shape.filtering import CorpusFilter, PartBatch, SourceParts
from prep.shape.id_keys import IdKeys, OtherTokenizerKeys
from prep.shape.matches import SeenKeys
from prep.shape.used_keys import Comparison, KeySender, UsedDropper
from prep.tokenizer.load import prepare_engine
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms import Transform
from prep.transforms.code.fim import fim_entries
from prep.transforms.hashes import MinHash

REASONS = {USED_BEFORE: "An earlier output holds it"}

log = logging.getLogger(__name__)


class UsedDocuments(CorpusFilter):
    """The filter that drops what earlier outputs hold. Its constructor runs the tasks that read them."""

    def __init__(
        self,
        work: Workspace,
        outputs: Sequence[UsedOutput],
        recipe: Recipe,
        tokenizer: TokenizerSpec,
        engine: Literal["auto", "reference"],
        row_length: int | None,
    ) -> None:
        minhash = _minhash_of(recipe)
        self._earlier_sources = [
            (number, name) for number, each in enumerate(outputs) for name in each.manifest.source_names
        ]
        self._used = SeenKeys("after", task_count(_key_count(outputs, recipe)))
        endings = sorted({*tokenizer.special_tokens.values(), *tokenizer.after})
        cuts = self._store_keys(work, outputs, minhash, endings, cut_lengths(recipe, row_length))
        own, others = None, dict[tuple[str, bool], OtherTokenizerKeys]()
        comparable = with_the_jobs_ids(outputs, recipe, tokenizer)
        for output in (each for each in outputs if not each.holds_text):
            key = output.tokenizer_key
            if output in comparable:
                own = IdKeys(key, tokenizer.special_text == "control", cuts[key], are_stored=True)
                if not lacks_the_jobs_holes(output, recipe):
                    continue
            definition = stored_definition(output.uri, output.manifest)
            if (plan := prepare_engine(definition, engine)).reason:
                log.warning(
                    "after: %s The reference engine, which is far slower, compares with it.", plan.reason
                )
            for control in _control_settings(output):
                others[key, control] = OtherTokenizerKeys(IdKeys(key, control, cuts[key]), plan, definition)
        by_text = any(each.holds_text for each in outputs)
        self.signatures: tuple[Transform, ...] = tuple(others.values())
        """What the encoders must add to each document, besides the job's signatures."""
        frame = FrameIds(tokenizer.before, tokenizer.after)
        lengths = [
            n for each in comparable for n in cut_lengths(each.manifest.recipe, each.manifest.row_length)
        ]
        self._comparison = Comparison(
            own, [each.keys for each in others.values()], by_text, bool(minhash), frame, endings, lengths
        )
        self._width = len(self._comparison.by_ids) + by_text + (minhash.bands if minhash else 0)
        self._position = 0

    def _store_keys(
        self,
        work: Workspace,
        outputs: Sequence[UsedOutput],
        minhash: MinHash | None,
        endings: Sequence[int],
        lengths: Sequence[int],
    ) -> dict[str, list[CutDocument]]:
        """Return the cut documents, by their tokenizer. This job cuts conversations at `lengths`."""
        exchange = Exchange(work, "after", "earlier", self._used.bucket_count)
        for number, output in enumerate(outputs):
            files = ListedFiles(output.uri, replace(output.manifest, input={}))
            list(work.map("after", partial(_check_file, number, files), output.compared_files))
            first_source = self._earlier_sources.index((number, output.manifest.source_names[0]))
            reader = KeyReader(output, first_source, minhash, self._used.bucket_count, endings, lengths)
            exchange.scatter(reader, [(number, *task) for task in reader.tasks()])
        cuts = defaultdict(list)
        for buckets in exchange.buckets():
            for described in work.map(
                "after", partial(used_keys.store_bucket, self._used), list(buckets.items())
            ):
                for tokenizer_key, cut in map(orjson.loads, described):
                    cuts[tokenizer_key].append(CutDocument(**cut))
        return cuts

    def begin_source(self, source: SourceParts) -> None:
        self._position = 0

    def filter(
        self, work: Workspace, source: SourceParts, batch: PartBatch, is_last: bool
    ) -> Iterator[Receipt]:
        groups = group_parts(source, batch, self._position, self._width)
        self._position = groups[-1].positions[-1]
        key = fingerprint("after", source.head_records, list(map(fingerprint, groups)))
        bucket_count = max(self._used.bucket_count, task_count(batch.documents * self._width))

        by_value = Exchange(work, "after", (key, "value"), bucket_count)
        sender = KeySender(key, self._comparison, self._files_by_size(source), bucket_count)
        by_value.scatter(sender, list(enumerate(groups)))

        by_group = Exchange(work, "after", (key, "group"), len(groups))
        for buckets in by_value.buckets():
            asked = [(bucket, partitions) for bucket, partitions in buckets.items() if partitions]
            by_group.scatter(partial(used_keys.look_up, self._used, bucket_count), asked)

        head_records = math.inf if source.head_records is None else source.head_records
        drop = UsedDropper(key, self._earlier_sources, source.rule, head_records)
        homes, unfiltered = (each.home == "val" for each in batch.receipts), iter(batch.receipts)
        for buckets in by_group.buckets():
            tasks = [(at, groups[at], [next(homes) for _ in groups[at].parts], buckets[at]) for at in buckets]
            for receipts in work.map("after", drop, tasks):
                for new, old in zip(receipts, unfiltered, strict=False):
                    yield replace(old, part=new.part, counts=new.counts, val_sums=new.val_sums)
            work.remove([name for at in buckets for name in used_keys.stored_names(work, key, at)], SUFFIX)

    def _files_by_size(self, source: SourceParts) -> dict[int | None, list[str]]:
        sizes = {cut.file_bytes for keys in self._comparison.by_ids for cut in keys.cuts}
        files: dict[int | None, list[str]] = {}
        for file in source.files:
            if file.entry.size in sizes:
                files.setdefault(file.entry.size, []).append(file.name)
        return files


def _check_file(number: int, files: ListedFiles, work: Workspace, name: str) -> None:
    """A changed token would let its document in again, and nobody would notice."""

    def check() -> bool:
        files[name].check_hash()
        return True

    work.save_once(work.name("check", number, name), check)


def with_the_jobs_ids(
    outputs: Sequence[UsedOutput], recipe: Recipe, tokenizer: TokenizerSpec
) -> list[UsedOutput]:
    """Return the outputs that the job's own ids can be compared with. For all others it needs the text."""
    files = [tokenizer.files[name] for name in TOKENIZER_FILES if name in tokenizer.files]
    key = fingerprint([hashlib.sha256(data).hexdigest() for data in files])
    return [
        output
        for output in outputs
        if not (output.holds_text or text_format(recipe.output))
        and (output.tokenizer_key, output.manifest.recipe.tokenizer.special_text)
        == (key, tokenizer.special_text)
    ]


def lacks_the_jobs_holes(output: UsedOutput, recipe: Recipe) -> bool:
    """Whether it may hold unchanged a file that this job's `fim` rearranges, so that the ids differ."""
    manifest = output.manifest
    return bool(fim_entries(recipe)) and len(fim_entries(manifest.recipe)) < len(manifest.source_names)


def _control_settings(output: UsedOutput) -> list[bool]:
    """Return the ways in which special tokens' text may have been encoded.

    What a template adds gets their ids. Of ids that were copied from shards, the recipe does not tell.
    """
    recipe = output.manifest.recipe
    sources = [each.source for each in recipe.mixture] or [recipe.source]
    is_remix = any(FROM_OUTPUT in file for file in output.manifest.input["files"])
    if is_remix or any(each.format in FOREIGN_FORMATS for each in sources):
        return [False, True]
    if recipe.tokenizer.special_text == "control":
        return [True]
    adds_tokens = any(each.template.default or each.template.cases for each in sources)
    return [False, True] if adds_tokens else [False]


def _minhash_of(recipe: Recipe) -> MinHash | None:
    signatures = dedup.signatures if (dedup := corpus_filter(recipe.dedup)) else ()
    return next((each for each in signatures if isinstance(each, MinHash)), None)


def _key_count(outputs: Sequence[UsedOutput], recipe: Recipe) -> int:
    bands = minhash.bands if (minhash := _minhash_of(recipe)) else 0
    return (1 + bands) * sum(int(each.manifest.documents["kept"]) for each in outputs)


def estimate_earlier_keys(outputs: Sequence[UsedOutput], recipe: Recipe) -> Usage:
    if not (keys := _key_count(outputs, recipe)):
        return Usage()
    room = exchange_room(KEY_BYTES * keys, task_count(keys), task_count(keys))
    return room.then(Usage(KEY_BYTES * keys, KEY_BYTES * keys - room.left))
