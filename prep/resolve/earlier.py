"""Opens the earlier outputs of `after`, and checks that they can be read."""

import logging
from collections.abc import Sequence

import orjson

from prep import storage
from prep.errors import UserError
from prep.loader.tokenizer import stored_definition
from prep.output.folder import OutputFolder
from prep.output.manifest import Manifest
from prep.resolve.sources import ResolvedSource
from prep.shape.earlier import UsedOutput
from prep.tokenizer.spec import Definition

log = logging.getLogger(__name__)


def resolve_earlier(paths: Sequence[str], output_uri: str) -> list[UsedOutput]:
    outputs = [_open(path, output_uri) for path in paths]
    listed = [each.identity for each in outputs]
    for output in outputs:
        if any(each not in listed for each in output.manifest.input.get("after", ())):
            log.warning(
                "%s was itself made after an output that `after` does not list, so that one's documents may "
                "be used again. List every earlier output.",
                storage.shown(output.uri),
            )
    return outputs


def warn_of_normalized_text(earlier: Sequence[UsedOutput], sources: Sequence[ResolvedSource]) -> None:
    """Decoded text that a source's tokenizer has changed matches only what the same tokenizer has stored."""
    for source in sources:
        for output in source.outputs:
            key = UsedOutput(output.uri, output.manifest).tokenizer_key
            others = [each for each in earlier if each.holds_text or each.tokenizer_key != key]
            if others and _may_normalize(stored_definition(output.uri, output.manifest)):
                log.warning(
                    "after: %s is compared with the decoded text of %s, whose tokenizer normalizes text. "
                    "A document that it has changed can be used again. Set %s.path to the original text.",
                    storage.shown(others[0].uri),
                    output.shown,
                    source.key,
                )


def _may_normalize(definition: Definition) -> bool:
    if definition.kind == "tokenizers":
        normalizer = orjson.loads(definition.data).get("normalizer")
        return normalizer not in (None, {"type": "Sequence", "normalizers": []})
    return definition.kind == "sentencepiece"


def _open(path: str, output_uri: str) -> UsedOutput:
    if not path:
        raise UserError("after holds an empty path. Name an output's folder, or set after=[].")
    uri = storage.absolute(path)
    if uri == output_uri:
        raise UserError(
            f"after lists this job's own output.uri, {storage.shown(uri)}. Write to a new folder."
        )
    try:
        output = UsedOutput(uri, Manifest.load(uri))
        output.files.format()
    except UserError as error:
        raise UserError(f"after: {error}") from None
    if not output.manifest.shards():
        raise UserError(f"after: {storage.shown(uri)} holds no documents. Take it out of the list.")
    if lost := [name for name in OutputFolder(uri).missing(output.manifest) if name in output.compared_files]:
        raise UserError(
            f"after: {storage.shown(storage.join(uri, lost[0]))} is missing, or is not of the size that its "
            "manifest gives. Without it, used documents would not be recognised. Copy that output again."
        )
    return output
