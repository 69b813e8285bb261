import io
import json
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from prep.errors import UserError
from prep.mask import build, build_mask, check_mask, write_mask
from prep.mask.build import as_spec
from tests.prep.mask.families import real_spec
from tests.prep.tokenizer.kernel.toys import byte_level, toy_json
from tests.support.material import ROOT
from tests.support.tokenizer_files import small_tokenizer


def written(spec, size=None, device=None):
    sink = io.BytesIO()
    write_mask(sink, spec, size, device)
    return sink.getvalue()


def test_the_file_is_what_numpy_would_save_whatever_the_size_of_a_batch(small_spec, small_mask, monkeypatch):
    saved = io.BytesIO()
    np.save(saved, small_mask)
    assert written(small_spec) == saved.getvalue()
    monkeypatch.setitem(build.BATCH_BITS, "cpu", 384 * 7)
    assert written(small_spec) == saved.getvalue()


def test_a_large_mask_streams_in_little_memory(small_spec):
    sizes = []
    written(small_spec)  # Load the compiled code.
    tracemalloc.start()
    write_mask(SimpleNamespace(write=lambda data: sizes.append(len(data))), small_spec, 1 << 16, None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(sizes[1:]) == 512 << 20
    assert peak < 16 << 20


def test_the_cpu_builder_needs_no_torch_and_the_other_says_so(small_model):
    script = """
import sys
from prep.errors import UserError
from prep.mask import build_mask
print(build_mask(sys.argv[1]).any(), "torch" in sys.modules)
sys.modules["torch"] = None
try:
    build_mask(sys.argv[1], torch_device="cuda")
except UserError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script, small_model], cwd=ROOT, text=True)
    assert output.startswith("True False\n")
    assert "shardmill[torch]" in output


def test_bare_ranks_are_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"cannot be built from a dict.*tiktoken\.Encoding"):
        build_mask({bytes([byte]): byte for byte in range(256)})


def test_the_size_is_padded_unless_it_is_given(small_spec):
    assert check_mask(real_spec("gpt2"), None) == 50304
    assert check_mask(small_spec, None) == 384
    assert check_mask(small_spec, 264) == 264
    assert build_mask(small_spec, 264).shape == (264, 33)


@pytest.mark.parametrize("size", [-8, 0, 256, 260, 10**9])
def test_a_bad_size_is_refused(small_spec, size):
    with pytest.raises(UserError, match=r"mask\.size"):
        check_mask(small_spec, size)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: json.loads(small_tokenizer().to_str()), "not BPE"),
        (lambda: toy_json("llama2", 0), "SentencePiece"),
        (lambda: toy_json("o200k", 0), "o200k"),
        (lambda: toy_json("qwen3_5", 0), "qwen3_5"),
        (lambda: toy_json("clip", 0) | {"pre_tokenizer": byte_level()}, "has no rule"),
    ],
    ids=["words", "llama2", "o200k", "qwen3_5", "gpt2 with a suffix"],
)
def test_other_pipelines_are_refused_with_the_reason(make, reason, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(make()))
    spec, sink = as_spec(tmp_path), io.BytesIO()
    with pytest.raises(UserError, match=rf"{reason}.*mask\.enabled=false"):
        check_mask(spec, None)
    with pytest.raises(UserError, match=reason):
        write_mask(sink, spec, None, None)
    assert not sink.getvalue()
