"""Refuses a frame by which OLMo-core would not find the conversations. The encoder checks each one again."""

from prep.errors import UserError
from prep.resolve.sources import ResolvedSource
from prep.resolve.stored_conversations import templates_of
from prep.tokenizer.control import ControlTokens
from prep.tokenizer.roles import WELL_KNOWN
from prep.tokenizer.spec import TokenizerSpec
from prep.transforms.chat.origin import DEFAULT
from prep.transforms.chat.placement import find_chat
from prep.transforms.chat.stored import DIALOGUE, StoredTemplate
from prep.transforms.chat.template import Rendered


def check_boundaries(source: ResolvedSource, tokenizer: TokenizerSpec) -> None:
    """Try the frame on a made-up conversation, so that the verdict does not depend on the first records."""
    for each in filter(None, _templates(source, tokenizer)):
        if isinstance(rendered := each.template.render(DIALOGUE), Rendered):
            _check(rendered.text, each.control, tokenizer)


def _templates(source: ResolvedSource, tokenizer: TokenizerSpec) -> list[StoredTemplate | None]:
    if source.shards:
        return templates_of(source, tokenizer) if source.shards.outputs else []
    chat = find_chat(source.pipeline.transforms)
    assert chat.control
    return [StoredTemplate(chat.compile(DEFAULT, {}), chat.control)]


def _check(text: str, control: ControlTokens, tokenizer: TokenizerSpec) -> None:
    names = {id_: name for name, id_ in control.ids.items()}
    eos, bos = names.get(tokenizer.after[-1]), names.get(tokenizer.before[0]) if tokenizer.before else ""
    if eos is None or bos is None or _is_one_document(text, eos, bos):
        return
    fault = f"writes the end token {eos!r} between turns, and OLMo-core would split a conversation there"
    if not text.startswith(bos):
        fault = f"does not begin with {bos!r}, so OLMo-core would join each conversation to the one before"
    own_bos = tokenizer.template_tokens.get("bos_token")
    unused = [each for each in WELL_KNOWN["eos_token"] if each in control.special and each not in text]
    if bos and _is_one_document(text, eos, ""):
        remedy = "tokenizer.frame=eos"
    elif not bos and own_bos and _is_one_document(text, eos, own_bos):
        remedy = f"tokenizer.frame=both. OLMo-core then looks for that token followed by {own_bos!r}"
    else:
        token = f"='{unused[0]}', a" if unused else " to a"
        remedy = f"tokenizer.eos{token} special token that the template does not write"
        remedy = f"tokenizer.frame=eos and {remedy}" if bos else remedy
    raise UserError(f"output.format=olmo: the chat template {fault}. Set {remedy}.")


def _is_one_document(text: str, eos: str, bos: str) -> bool:
    """OLMo-core ends a document at each EOS. If its config has a BOS, it ends one where BOS follows EOS."""
    return text.startswith(bos) and eos + bos not in text.removesuffix(eos)
