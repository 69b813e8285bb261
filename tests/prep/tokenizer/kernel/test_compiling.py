import pytest

from prep.tokenizer.engine import as_texts
from prep.tokenizer.kernel import engine
from prep.tokenizer.kernel.tables import load_tables
from prep.tokenizer.spec import Definition
from tests.support.material import GPT2, hub_file

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [GPT2, "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_the_other_process_is_asked_for_the_very_code_that_encoding_needs(name, monkeypatch):
    asked = []
    monkeypatch.setattr(engine, "compile_in_another_process", lambda *call: asked.append(call))
    tables = load_tables(Definition("tokenizers", hub_file(name).read_bytes()))
    engine.KernelEngine(tables, None, has_spare_core=True).encode(as_texts(["Some words."]))
    ((function, *arguments),) = asked
    assert tuple(map(function.typeof_pyval, arguments)) in function.signatures
