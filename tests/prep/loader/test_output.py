import os
import pickle
import subprocess
import sys

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prep
from prep.formats.parquet import RowGroups
from prep.loader import fork_safe
from tests.support.forgery import edit_manifest, forge_rows
from tests.support.jobs import (
    END,
    byte_tokens,
    prepare,
    sha256,
    write_jsonl,
)
from tests.support.material import GPT2, hub_file
from tests.support.text import TOKEN_FORMATS
from tests.support.traced import MIXED_UP, PACKED_AND_DRAWN, document_at, write_mixture

pytestmark = pytest.mark.slow

SHARDS = "output.shard_tokens=3000"
NARROW = [("llmc", "uint16"), ("parquet", "uint16")]
"""tests/test_stored.py reads 16-bit ids in every other format."""


def assert_reads_as(output, written, origins):
    random = np.random.default_rng(0)
    assert output.splits == ("train", "val")
    for split in output.splits:
        tokens, expected = output.tokens(split), written.tokens(split)
        assert (len(tokens), tokens.dtype) == (len(expected), written.manifest["dtype"])
        assert np.asarray(tokens).tolist() == expected
        assert [document.tolist() for document in output.documents(split)] == [
            byte_tokens([text]) for text in written.documents(split)
        ]
        for start, length in random.integers(0, [len(expected), 900], (10, 2)).tolist():
            assert tokens[start : start + length].tolist() == expected[start : start + length]
            found, (text, within) = output.locate(start, split), document_at(expected, start)
            assert (found.file, found.row, found.id) == origins[text]
            assert found.document_offset + start - found.start == within


@pytest.mark.parametrize(("format_", "dtype"), [(name, "uint32") for name in TOKEN_FORMATS] + NARROW)
def test_tokens_documents_and_origins_in_every_format(traced, tmp_path, small_groups, format_, dtype):
    written = prepare(
        traced[0], tmp_path, *MIXED_UP, SHARDS, f"output.format={format_}", f"output.dtype={dtype}"
    )
    assert len(written.names("train")) > 2
    assert_reads_as(prep.open(tmp_path), written, traced[1])


def test_the_vocabulary_size_has_room_for_added_tokens(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["a<x>b"])
    settings = (
        f"tokenizer.name={hub_file(GPT2)}",
        "tokenizer.add_tokens=[<x>]",
        "tokenizer.special_text=control",
    )
    output = prep.open(prepare(source, tmp_path / "out", *settings, "tokenizer.engine=reference").folder)
    assert output.vocabulary_size == max(output.tokens()) + 1 == 50_258


def test_rows_that_were_drawn_at_random_are_traced(traced, tmp_path, small_groups):
    written = prepare(traced[0], tmp_path, *PACKED_AND_DRAWN, SHARDS)
    texts = {(file, row): text for text, (file, row, _) in traced[1].items()}
    output, expected = prep.open(tmp_path), written.tokens()
    for position in np.random.default_rng(0).integers(0, len(expected), 40):
        found = output.locate(position)
        assert found.start <= position < found.stop
        document = byte_tokens([texts[found.file, found.row]])[found.document_offset :]
        assert expected[found.start : found.stop] == document[: found.stop - found.start]
    assert sorted(np.concatenate(list(output.documents())).tolist()) == sorted(expected)


@pytest.mark.parametrize("packing", [(), ("output.format=parquet", "pack.mode=best_fit", "pack.length=64")])
def test_a_mixtures_documents_and_their_sources(tmp_path, small_groups, packing):
    mixture, texts = write_mixture(tmp_path)
    settings = ("budget.train_tokens=3001", "output.shard_tokens=300", "shuffle.mode=global", *packing)
    written = prepare("null", tmp_path / "out", *mixture, *settings)
    output, tokens = prep.open(written.folder), written.tokens()
    found = [output.locate(position) for position in range(len(tokens))]
    assert found.count(None) == written.manifest["padding_tokens"]
    for each in set(found) - {None}:
        document = byte_tokens([texts[each.source, each.file, each.row]])[each.document_offset :]
        assert tokens[each.start : each.stop] == document[: each.stop - each.start]
    documents = [document.tolist() for document in output.documents()]
    assert sum(documents, []) == [token for token, home in zip(tokens, found, strict=True) if home]  # noqa: RUF017
    if not packing:
        assert len(documents) == sum(not row["document_offset"] for row in written.index())


def test_documents_of_two_sources_are_not_joined_though_their_numbers_agree(tmp_path):
    settings = ["split.mode=head", "split.val_tokens=8", "budget.train_tokens=4", "output.shard_tokens=2"]
    for name in "ab":
        path = write_jsonl(tmp_path / f"{name}.jsonl", [name * 30])
        settings += [f"mixture.{name}.path={path}", f"mixture.{name}.weight=1"]
    written = prepare("null", tmp_path / "out", *settings)
    # As if the second shard took up its document 0 where the first leaves its own.
    forge_rows(written.folder, "index/documents-005.parquet", lambda rows: rows[0].update(document_offset=6))
    assert [bytes(each.tolist()) for each in prep.open(written.folder).documents()] == [b"aa", b"bb"]


def test_locating_reads_little_of_the_index(traced, tmp_path, small_groups, monkeypatch):
    prepare(traced[0], tmp_path, "output.shard_tokens=null")
    assert pq.read_metadata(tmp_path / "index/documents-000.parquet").num_row_groups > 30
    groups, read = [], RowGroups.read
    monkeypatch.setattr(RowGroups, "read", lambda *request: groups.append(request) or read(*request))
    output = prep.open(tmp_path)
    assert output.locate(len(output.tokens()) - 1).file == "b.parquet"
    assert len(groups) <= 2


def test_a_token_that_the_index_does_not_cover_has_no_location(traced, tmp_path):
    written, path = prepare(traced[0], tmp_path), tmp_path / "index/documents-000.parquet"
    first, second, *rest = written.index()
    before = path.read_bytes()
    pq.write_table(pa.Table.from_pylist([*rest, first | {"source": "web"}]), path)
    manifest = (tmp_path / "manifest.json").read_text().replace(sha256(before), sha256(path.read_bytes()))
    manifest = manifest.replace(f'"bytes": {len(before)},', f'"bytes": {path.stat().st_size},')
    (tmp_path / "manifest.json").write_text(manifest)
    output = prep.open(tmp_path)
    assert output.locate(second["offset"]) is None
    assert output.locate(second["offset"] - 1).row == 0


@pytest.mark.parametrize("format_", ["llmc", "parquet"])
def test_a_batch_of_windows_is_gathered_across_shards(traced, tmp_path, small_groups, format_):
    expected = prepare(traced[0], tmp_path, SHARDS, f"output.format={format_}").tokens()
    starts = np.arange(0, len(expected) - 179, 179)[::-1]
    rows = prep.open(tmp_path).tokens().gather(starts, 179)
    assert rows.tolist() == [expected[at : at + 179] for at in starts]


def test_a_format_from_a_newer_release_is_refused(traced, tmp_path):
    prepare(traced[0], tmp_path)
    edit_manifest(tmp_path, lambda manifest: manifest["recipe"]["output"].update(format="novel"))
    with pytest.raises(prep.UserError, match="has the unknown format novel"):
        prep.open(tmp_path).tokens()[0]


def test_tokens_index_as_a_list_does(traced, tmp_path):
    expected = prepare(traced[0], tmp_path, SHARDS).tokens()
    output = prep.open(tmp_path)
    tokens = output.tokens()
    for key in np.s_[-10:, 5:2, 2990:3010:3, 6100:2000:-7, : 10**12, 10**12 :]:
        assert tokens[key].tolist() == expected[key]
    assert (tokens[-1], tokens[np.int64(3000)], list(tokens)) == (END, expected[3000], expected)
    assert [each.tolist() for each in output.documents()[-1:]] == [byte_tokens(list(traced[1])[-1:])]
    with pytest.raises(IndexError, match=f"there are {len(expected):,}"):
        tokens[len(expected)]
    with pytest.raises(ValueError, match="read-only"):
        tokens[:5][0] = 1


def test_maps_hold_no_descriptors_and_are_not_pickled(traced, tmp_path):
    written = prepare(traced[0], tmp_path, SHARDS)
    output, before = prep.open(tmp_path), psutil.Process().num_fds()
    documents = output.documents()
    assert output.tokens()[:].tolist() == written.tokens()
    assert psutil.Process().num_fds() <= before
    assert output.tokens()[:1000].tobytes() not in pickle.dumps((output, documents))
    assert pickle.loads(pickle.dumps(documents))[3].tolist() == documents[3].tolist()


def test_mistakes_and_damage_are_named(traced, tmp_path):
    with pytest.raises(prep.UserError, match="not a finished output"):
        prep.open(tmp_path)
    prepare(traced[0], tmp_path, SHARDS)
    os.truncate(tmp_path / "train_001.bin", 100)
    (tmp_path / "train_002.bin").unlink()
    output = prep.open(tmp_path)
    for call, message in [
        (lambda: output.tokens("val"), "no tokens in the split 'val'. Choose train"),
        (lambda: output.locate(-1), "no token -1 in train"),
        (lambda: output.decode([999]), "no id 999"),
        (lambda: output.tokens()[3000], "train_001.bin has 100 bytes, not 6,000"),
        (lambda: output.tokens()[6000], "train_002.bin is missing"),
    ]:
        with pytest.raises(prep.UserError, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "word", "damaged", "message"),
    [
        ("train_000.parquet", b"input_ids", b"input_idr", "has no column input_ids"),
        ("train_000.parquet", b"input_ids", b"input_id\xf3", "cannot be read"),
        ("index/documents-000.parquet", b"source", b"sourcd", "has no column source"),
        ("tokenizer/tokenizer.json", b'"a"', b'"c"', "has been changed"),
    ],
)
def test_a_flipped_bit_in_a_name_is_blamed_on_its_file(tmp_path, name, word, damaged, message):
    source = write_jsonl(tmp_path / "a.jsonl", ["a"])
    file = prepare(source, tmp_path / "out", "output.format=parquet").folder / name
    file.write_bytes(file.read_bytes().replace(word, damaged))
    output = prep.open(tmp_path / "out")
    with pytest.raises(prep.UserError, match=f"{name} {message}"):
        output.decode(output.documents()[0])


def test_the_helper_process_starts_though_a_trainer_has_put_a_path_object_on_sys_path(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    started = fork_safe._HelperProcess()
    assert started.call(len, "abc") == 3
    started._process.stdin.close()


def test_reading_imports_no_heavy_library(traced, tmp_path):
    prepare(traced[0], tmp_path, "output.format=parquet")
    code = f"import prep, sys; o = prep.open({str(tmp_path)!r}); o.decode(o.documents()[0]); o.locate(0)"
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; print(*sys.modules)"], text=True)
    assert not set(loaded.split()) & {"torch", "ray", "hydra", "transformers", "numba", "pandas"}
