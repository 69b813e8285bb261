import pickle
from itertools import pairwise

import numpy as np
import pytest

from prep.loader.documents import DocumentScan
from prep.output.manifest import Manifest
from tests.support.jobs import END, prepare, prose, write_jsonl

pytestmark = pytest.mark.slow

TEXTS = prose(24, words=12)
ROWS = ("output.format=parquet", "pack.length=32")
LAYOUTS = {
    "plain": (),
    "head": ("split.mode=head", "split.val_tokens=500"),
    "every_nth": ("split.mode=every_nth", "split.every=3", "output.format=megatron"),
    "best_fit": (*ROWS, "pack.mode=best_fit", "split.mode=head", "split.val_tokens=500"),
    "rows": (*ROWS, "pack.mode=concat", "split.mode=rows", "split.fraction=0.3"),
    "budget": ("budget.tokens=900",),
}


def documents_of(output, ranges, *arguments):
    manifest = Manifest.load(str(output.folder))
    (scan := DocumentScan(str(output.folder), manifest, *arguments)).prepare()
    scan = pickle.loads(pickle.dumps(scan))
    bounds = np.linspace(0, manifest.tokens(*arguments[:1]), ranges + 1).astype(int).tolist()
    rows = [row for each in pairwise(bounds) for table in scan.read(*each) for row in table.to_pylist()]
    for row in rows:
        ids = np.frombuffer(row["ids"], "<u2")
        row["bytes"] = ids[ids != END].astype(np.uint8).tobytes()
    return rows


@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize(
    ("layout", "frame"),
    [*((each, "bos") for each in LAYOUTS), ("head", "eos"), ("rows", "eos"), ("budget", "eos")],
)
def test_ranges_give_each_document_once_and_know_which_are_whole(layout, frame, tmp_path):
    settings = (*LAYOUTS[layout], f"tokenizer.frame={frame}", "output.shard_tokens=150")
    output = prepare(write_jsonl(tmp_path / "in.jsonl", TEXTS), tmp_path / "out", *settings)
    is_scattered = layout in ("best_fit", "rows")
    for split in (None, "train", "val"):
        indexed = [row for row in output.index() if split in (None, row["split"])]
        rows = documents_of(output, 1, split, is_scattered)
        assert rows == documents_of(output, 7, split, is_scattered)
        assert [row["row"] for row in rows] == sorted({row["row"] for row in indexed})
        for row in rows:
            text, pieces = TEXTS[row["row"]].encode(), [each for each in indexed if each["row"] == row["row"]]
            assert row["is_whole"] == (sum(each["tokens"] for each in pieces) == len(text) + 1)
            assert row["bytes"] == text if row["is_whole"] else row["bytes"] in text
            assert {each for each in ("train", "val") if row[f"in_{each}"]} == {
                each["split"] for each in pieces
            }


@pytest.mark.parametrize("packing", [(), (*ROWS, "pack.mode=best_fit")])
def test_repeats_stay_by_position_and_are_marked_by_number(packing, tmp_path):
    paths = [
        write_jsonl(tmp_path / name, texts)
        for name, texts in {"a.jsonl": TEXTS, "b.jsonl": TEXTS[:3]}.items()
    ]
    mixture = [
        f"+mixture.{path.stem}.{key}"
        for path in paths
        for key in (f"path={path}", "weight=1", "max_passes=9")
    ]
    output = prepare(
        "null", tmp_path / "out", *mixture, "budget.tokens=1600", "output.shard_tokens=70", *packing
    )
    starts = [(row["source"], row["row"]) for row in output.index() if not row["document_offset"]]
    by_number = documents_of(output, 7, None)
    assert sorted((row["source"], row["row"]) for row in by_number) == sorted(starts)
    firsts = [row for row in by_number if row["source"] == "b" and not row["is_repeat"]]
    assert [row["bytes"].decode() for row in firsts] == TEXTS[:3]
    if not packing:
        assert [(row["source"], row["row"]) for row in documents_of(output, 7, "train")] == starts


@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize(
    "job",
    [
        (*LAYOUTS["every_nth"], "budget.tokens=700"),
        (*LAYOUTS["head"], "budget.tokens=2400"),
        (*LAYOUTS["head"], "budget.tokens=1300", "+mixture.a.val_tokens=250"),
        (*ROWS, "pack.mode=concat", "split.mode=every_nth", "split.every=2", "budget.tokens=900"),
    ],
)
def test_without_an_end_token_no_shortened_document_of_a_mixture_passes_for_whole(job, tmp_path):
    texts = {"a": TEXTS, "b": TEXTS[:13:-1]}
    mixture = [
        f"+mixture.{name}.{key}"
        for name in texts
        for key in (
            f"path={write_jsonl(tmp_path / f'{name}.jsonl', texts[name])}",
            "weight=1",
            "max_passes=9",
        )
    ]
    output = prepare("null", tmp_path / "out", *mixture, *job, "tokenizer.frame=bos")
    for split in (None, "train", "val"):
        rows = [row for row in documents_of(output, 3, split) if not row["is_repeat"]]
        is_whole = [row["bytes"] == texts[row["source"]][row["row"]].encode() for row in rows]
        judged = [(row["is_whole"], truth) for row, truth in zip(rows, is_whole, strict=True)]
        assert (True, False) not in judged
        assert judged.count((False, True)) <= len(texts)
