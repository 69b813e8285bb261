"""Checks of loss masks: what holds for every one, and the comparison of a sample with its source."""

from collections.abc import Iterable, Iterator

import numpy as np

from prep.arrays import Flags, Tokens, from_binary
from prep.encode.conversations import ConversationRules
from prep.formats.format import ScannedChunk
from prep.loader.files import ListedFiles
from prep.loader.output import shard_loss_mask
from prep.tokenizer.engine import Encoded
from prep.verify.fragments import ConversationSample, FragmentBatch, Sample, name_token


def with_loss_masks(files: ListedFiles, shard: str, chunks: Iterable[ScannedChunk]) -> Iterator[ScannedChunk]:
    """Add the loss mask to a shard's chunks, if its format stores that in another file."""
    if not (files.manifest.has_loss_masks and (name := files.token_format().loss_mask_file(shard))):
        yield from chunks
        return
    stored, start = shard_loss_mask(files, files[shard].record), 0
    for chunk in chunks:
        values = stored[start : start + len(chunk.tokens)].view(np.uint8)
        if values.max(initial=0) > 1:
            at = int(np.argmax(values > 1))
            raise files[name].damaged(f"its byte {start + at:,} is {values[at]}, and not 0 or 1")
        start += len(values)
        yield chunk._replace(loss_mask=values.view(np.bool_))


def wrong_loss_mask(batch: FragmentBatch, trains_first_token: bool) -> str | None:
    """Describe a document whose loss mask no job would write, if there is one."""
    trainable = batch.lengths - (0 if trains_first_token else 1)
    wrong = {
        "is plain text, but not all of it is trained": ~batch.is_conversation & (batch.trained < trainable),
        "is a conversation with no trained token": (
            batch.is_conversation & batch.is_uncut & (batch.trained == 0) & (trainable > 0)
        ),
    }
    for fault, applies in wrong.items():
        if applies.any():
            return f"the document at {name_token(*batch.locate(batch.starts[applies.argmax()]))} {fault}"
    return None


def difference(
    sample: Sample, text: str, tokens: Tokens, loss_mask: Flags | None, possible: Iterable[ConversationRules]
) -> str | None:
    """Name what differs between a sample and its whole document: "it", "its loss mask", or nothing.

    A conversation may have been cut or ended by any of the `possible` rules.
    """
    if not isinstance(sample, ConversationSample):
        return None if loss_mask is None and sample.is_from(text, tokens) else "it"
    if loss_mask is None:
        return "it"
    encoded = Encoded(tokens.astype(np.uint32), np.array([len(tokens)]), loss_mask=loss_mask.view(np.uint8))
    differs = "it"
    for rules in possible:
        fitted = rules.apply(encoded, np.dtype(np.uint32))
        if sample.is_from(text, from_binary(fitted.ids, np.dtype(np.uint32))):
            if sample.has_loss_mask(from_binary(fitted.loss_masks, np.dtype(np.bool_))):
                return None
            differs = "its loss mask"
    return differs
