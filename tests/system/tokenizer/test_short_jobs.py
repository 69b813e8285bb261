"""The guard of a job that ends before Gemma's whole reference would be loaded."""

from unittest.mock import patch

import pytest

from prep.recipe import TokenizerSettings
from prep.tokenizer import guard
from prep.tokenizer.abridged import abridge
from prep.tokenizer.engine import as_texts
from prep.tokenizer.reference import ReferenceEngine
from prep.tokenizer.resolve import resolve_tokenizer
from tests.prep.tokenizer.test_guard import spoil_kernel
from tests.support.jobs import job_arguments, prepare, prose, shardmill, write_jsonl
from tests.support.material import vocabulary

TEXTS = [*prose(5), "<table>\n\n\n<td>風車 \U000323b0\x00</td> </table><start_of_turn>", "a" * 99]


@pytest.fixture
def gemma():
    return f"tokenizer.name={vocabulary('gemma3')}"


def test_a_kernel_that_passes_the_probes_stops_a_job_of_three_documents(gemma, tmp_path, monkeypatch):
    spoil_kernel(monkeypatch, "quern")
    source = write_jsonl(tmp_path / "a.jsonl", ["The wheel turns.", "The quern grinds.", "The end."])
    result = shardmill(*job_arguments(source, tmp_path / "out", gemma))
    assert result.code == 1
    assert f"{source}, line 2: In bytes 0 to 17 of the document, the kernel and the reference" in result.err
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize("is_chat", [False, True], ids=["text", "chat"])
def test_a_right_kernel_is_checked_without_the_whole_reference(gemma, tmp_path, monkeypatch, is_chat):
    turns = [[{"role": role, "content": text} for role in ("user", "assistant")] for text in prose(5)]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": each} for each in turns] if is_chat else TEXTS)
    monkeypatch.setattr(
        guard._EncodedBatch, "check", lambda *_: pytest.fail("The whole reference was asked.")
    )
    with patch.object(guard, "ReferenceEngine", side_effect=ReferenceEngine) as load_abridged:
        prepare(source, tmp_path / "out", gemma, *(["recipe=chat"] if is_chat else []))
    assert load_abridged.call_count == 1


@pytest.mark.parametrize("name", ["gemma3", "llama3"])
def test_an_abridged_tokenizer_gives_the_ids_of_the_whole(name):
    whole = resolve_tokenizer(TokenizerSettings(str(vocabulary(name)))).definition
    abridged = abridge(whole, TEXTS)
    assert len(abridged.data) < len(whole.data) / 10
    engines = ReferenceEngine(abridged), ReferenceEngine(whole)
    for control in (False, True):
        ours, theirs = (each.encode(as_texts(TEXTS), control=control).tokens.tolist() for each in engines)
        assert ours == theirs
