"""MinHash on conversations that are tokens already, in a source or in `after`. It needs their template."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from prep import storage
from prep.errors import UserError
from prep.filenames import SAVED_TOKENIZER
from prep.loader.files import ListedFiles
from prep.loader.tokenizer import stored_tokenizer
from prep.output.manifest import Manifest
from prep.resolve.sources import ResolvedSource
from prep.shape.earlier import UsedOutput
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.chat.origin import CONFIG
from prep.transforms.chat.stored import StoredMessages, StoredTemplate, TurnHeaders

log = logging.getLogger(__name__)


def templates_of(source: ResolvedSource, tokenizer: TokenizerSpec) -> list[StoredTemplate | None]:
    """Return those of a source's stored conversations. Another tool's are assumed to have the job's."""
    assert source.shards
    if not source.shards.outputs:
        return [StoredTemplate.of(tokenizer)]
    outputs = (each for each in source.shards.outputs if each.manifest.has_loss_masks)
    distinct = {each.read(CONFIG): each for each in outputs}
    return [_template_in(each.uri, each.manifest) for each in distinct.values()]


def _template_in(uri: str, manifest: Manifest) -> StoredTemplate | None:
    files = ListedFiles(uri, manifest)
    for name in (CONFIG, SAVED_TOKENIZER):
        files[name].check_hash()
    return StoredTemplate.of(stored_tokenizer(uri, manifest))


def comparing_messages(source: ResolvedSource, tokenizer: TokenizerSpec) -> ResolvedSource:
    """Have MinHash read only the messages of this source's stored conversations, or refuse the job."""
    headers, *others = {each.headers() if each else None for each in templates_of(source, tokenizer)}
    if others or not headers or headers.keeps_system:
        cause = "they have several templates" if others else _why_inseparable(headers)
        raise UserError(
            f"dedup.mode=minhash cannot find the messages in the conversations of {source.key}.path, since "
            f"{cause}. A shared system prompt would make distinct ones near-duplicates. Set "
            "dedup.mode=exact, or use MinHash in the job that reads the messages."
        )
    if headers.keeps_tools:
        log.warning(
            "MinHash also compares the definitions of tools in %s.path, since %s. If they are long, distinct "
            "conversations can be near-duplicates. Then use MinHash in the job that reads the messages.",
            source.key,
            _why_inseparable(headers),
        )
    return replace(source, signatures=(StoredMessages(headers), *source.signatures))


def with_headers(earlier: Sequence[UsedOutput]) -> list[UsedOutput]:
    """Tell each earlier output of conversations where its messages are. A doubt can only hide a match."""
    return [_with_headers(each) if each.manifest.has_loss_masks else each for each in earlier]


def _with_headers(output: UsedOutput) -> UsedOutput:
    headers = template.headers() if (template := _template_in(output.uri, output.manifest)) else None
    if not headers or headers.keeps_system or headers.keeps_tools:
        log.warning(
            "after: MinHash may miss near-copies of those conversations of %s that have a long system prompt "
            "or tools, since %s. Exact copies are found.",
            storage.shown(output.uri),
            _why_inseparable(headers),
        )
    return replace(output, headers=headers)


def _why_inseparable(headers: TurnHeaders | None) -> str:
    if not headers:
        return "their tokenizer has no chat template that marks each turn"
    return f"the template writes {'the system prompt' if headers.keeps_system else 'tools'} among the prompts"
