import json
import pickle
import re
import subprocess
import sys
from collections import Counter

import pytest

import prep
from prep.formats import FORMATS
from tests.support.jobs import job_arguments, prepare, shardmill
from tests.support.material import ROOT

torch = pytest.importorskip("torch")

LENGTH = 179
SHARDS = "output.shard_tokens=3000"

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def written(traced, tmp_path_factory):
    return prepare(traced[0], tmp_path_factory.mktemp("windows"), SHARDS, "output.format=llmc")


@pytest.fixture(scope="module")
def expected(written):
    tokens = written.tokens()
    return [tuple(tokens[at : at + LENGTH]) for at in range(0, len(tokens) - LENGTH + 1, LENGTH)]


def windows_of(written, **options):
    return prep.Windows(written.folder, **{"length": LENGTH, "batch_size": 4, "seed": 3, **options})


def batches(windows, workers=0):
    options = {"num_workers": workers, "timeout": 60} if workers else {}
    loader = torch.utils.data.DataLoader(windows, batch_size=None, **options)
    return [list(map(tuple, batch.tolist())) for batch in loader]


def steps_of(written, world_size, workers=0, **options):
    """Return each step's windows from all ranks, in the order in which they were dealt."""
    ranks = [windows_of(written, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    steps = zip(*(batches(windows, workers) for windows in ranks), strict=True)
    return [[step[at % world_size][at // world_size] for at in range(sum(map(len, step)))] for step in steps]


def joined(steps):
    return [window for step in steps for window in step]


def test_two_ranks_of_two_workers_give_each_window_once_an_epoch(written, expected):
    assert len(expected) % 8
    stream = joined(steps_of(written, world_size=2, workers=2, epochs=2))
    first, second = stream[: len(expected)], stream[len(expected) :]
    assert Counter(first) == Counter(second) == Counter(expected)
    assert expected != first != second


def test_stopped_at_any_step_it_resumes_with_the_same_batches(written, monkeypatch):
    monkeypatch.setattr("prep.loader.windows.WINDOWS_ORDERED_AT_ONCE", 30)
    options = {"batch_size": 9, "epochs": 2, "rank": 1, "world_size": 2}
    windows = windows_of(written, **options)
    unbroken = batches(windows)
    for stop in range(len(unbroken) + 1):
        state = json.loads(json.dumps(windows.state(stop)))
        assert batches(windows_of(written, **options, state=state)) == unbroken[stop:]
    resumed = windows_of(written, **options, state=windows.state(3))
    assert batches(windows_of(written, **options, state=resumed.state(2)), workers=2) == unbroken[5:]


def test_another_world_size_goes_on_with_the_same_windows(written):
    unbroken = steps_of(written, world_size=2, batch_size=6, epochs=2)
    state = windows_of(written, rank=0, world_size=2, batch_size=6).state(5)
    assert steps_of(written, world_size=3, batch_size=4, epochs=2, state=state) == unbroken[5:]
    assert joined(steps_of(written, world_size=5, epochs=2, state=state)) == joined(unbroken[5:])


def test_all_ranks_have_as_many_steps_and_drop_last_leaves_only_full_ones(written, expected):
    options = {"world_size": len(expected) - 1, "batch_size": 1}
    assert [len(batch) for batch in windows_of(written, rank=0, **options)] == [1, 1]
    assert [len(batch) for batch in windows_of(written, rank=1, **options)] == [1, 0]
    assert [len(batch) for batch in windows_of(written, rank=0, drop_last=True, **options)] == [1]


def test_without_a_seed_windows_come_in_order(written, expected):
    assert joined(batches(windows_of(written, seed=None))) == expected


def test_starts_say_where_a_batch_lies(written):
    windows, tokens = pickle.loads(pickle.dumps(windows_of(written))), written.tokens()
    assert windows[7].dtype == torch.int64
    assert windows[7].tolist() == [tokens[at : at + LENGTH] for at in windows.starts(7)]


def test_the_place_in_the_world_is_that_of_torch_distributed(written, monkeypatch):
    expected = batches(windows_of(written, rank=2, world_size=3))
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(prep.UserError, match="every rank would get the same windows"):
        windows_of(written)
    for name, value in {"is_initialized": True, "get_rank": 2, "get_world_size": 3}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert batches(windows_of(written)) == expected


@pytest.mark.parametrize("format_", ["raw", pytest.param("parquet", marks=pytest.mark.exhaustive)])
def test_workers_read_object_storage_after_their_parent_has(traced, written, s3, format_):
    uri = s3.new_folder()
    assert shardmill(*job_arguments(traced[0], uri, f"output.format={format_}")).code == 0
    remote = prep.Windows(uri, length=LENGTH, batch_size=4, seed=3)
    assert len(remote[0]) == 4
    assert batches(remote, workers=2) == batches(windows_of(written))
    assert len(remote[1]) == 4
    s3.client.delete_object(Bucket="bucket", Key=f"{uri.split('/', 3)[3]}/train_000{FORMATS[format_].suffix}")
    with pytest.raises(prep.UserError, match="is missing"):
        batches(prep.Windows(uri, length=LENGTH, batch_size=4), workers=1)


def test_mistakes_are_refused(traced, written, tmp_path):
    windows = windows_of(written)
    other = windows_of(prepare(traced[0], tmp_path, "shuffle.mode=block")).state(1)
    for options, message in [
        ({"state": windows.state(1), "seed": 4}, "saved with seed=3, not 4"),
        ({"state": windows.state(1), "length": 5}, f"saved with length={LENGTH}, not 5"),
        ({"state": other}, "saved for other tokens"),
        ({"state": {"step": 1}}, "not what Windows.state returns"),
        ({"state": "state.json"}, "not what Windows.state returns"),
        ({"length": 10**6}, "is more than the"),
        ({"batch_size": 0}, "batch_size=0 must be 1 or more"),
        ({"rank": 2, "world_size": 2}, "rank < world_size"),
        ({"split": "val"}, "no tokens in the split 'val'"),
    ]:
        with pytest.raises(prep.UserError, match=message):
            windows_of(written, **options)
    padded = prepare(
        traced[0], tmp_path / "padded", "output.format=parquet", "pack.mode=best_fit", "pack.length=99"
    )
    with pytest.raises(prep.UserError, match="hold padding"):
        windows_of(padded)
    with pytest.raises(prep.UserError, match="before it was resumed"):
        windows.state(len(windows) + 1)
    with pytest.raises(prep.UserError, match="batch_size=None"):
        next(iter(torch.utils.data.DataLoader(windows)))


@pytest.mark.exhaustive
def test_the_example_learns_and_the_mask_lowers_its_loss(corpus, tmp_path):
    settings = [
        f"tokenizer.name={corpus}/stories/tok4096.model",
        *("source.max_bytes=100_000", "split.mode=every_nth", "split.every=10", "mask.enabled=true"),
    ]
    prepare(corpus / "stories/TinyStories-valid.txt", tmp_path, *settings, "mask.device=cpu")
    command = [sys.executable, "examples/train_tiny.py", tmp_path, "--steps", "20"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    first, plain = map(float, re.search(r"(\S+) before, (\S+) after", printed).groups())
    masked = float(re.search(r"canonical mask: (\S+)", printed)[1])
    assert 2 < masked < plain < first - 0.5
