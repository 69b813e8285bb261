"""`execution.mode=auto`, as `shardmill plan` and the summary report it."""

import pytest

from prep import machine
from prep.job import placement
from tests.support.jobs import byte_tokenizer, prepare, shardmill, write_jsonl

pytestmark = pytest.mark.slow

GB = 10**9
USER_CODE = "source.normalize.function=string:capwords"


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Where a job would run on a machine of this size, if its input had so many bytes."""
    source = write_jsonl(tmp_path / "a.jsonl", ["one", "two"])

    def where(*settings, cpus=4, memory=100 * GB, text_bytes=None):
        with monkeypatch.context() as patch:
            patch.setattr(placement, "allowed_cpus", lambda: cpus)
            patch.setattr(placement, "allowed_memory", lambda: memory)
            if text_bytes:
                patch.setattr(placement, "_text_bytes", lambda _: text_bytes)
            common = (
                f"source.path={source}",
                f"tokenizer.name={byte_tokenizer()}",
                f"output.uri={tmp_path}/out",
            )
            result = shardmill("plan", *common, *settings)
        assert result.code == 0, result.err
        return next(line.split(None, 1)[1] for line in result.out.splitlines() if line.split()[0] == "runs")

    return where


def test_a_small_job_runs_inline_and_its_summary_says_so(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["one"])
    output = prepare(source, tmp_path / "out", "execution.mode=auto", "execution.workers=3")
    assert "inline, on 3 threads, since Ray would not be quicker" in output.result.out


def test_threads_are_limited_by_cores_and_by_memory(planned):
    assert planned(cpus=16).startswith("inline, on 16 threads")
    assert planned(cpus=16, memory=2 * GB).startswith("inline, on 3 threads")
    assert planned("source.block_bytes=1GB", cpus=16, memory=2 * GB).startswith("inline, on 1 thread,")


@pytest.mark.parametrize(("address", "mode"), [("auto", "on Ray"), ("local", "inline"), ("", "inline")])
def test_an_attached_cluster_gets_even_a_small_job(planned, monkeypatch, address, mode):
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert planned().startswith(mode)


def test_a_stated_mode_wins(planned, monkeypatch):
    assert planned("execution.mode=ray") == "on Ray"
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert planned("execution.mode=inline") == "inline, on 4 threads"


def test_a_gpu_that_is_wanted_sends_the_job_to_ray(planned, monkeypatch):
    monkeypatch.setattr(placement, "has_gpu", lambda: True)
    assert planned().startswith("inline")
    assert planned("mask.enabled=true", "mask.device=cpu").startswith("inline")
    assert planned("mask.enabled=true") == "on Ray, since the job wants a GPU"


@pytest.mark.parametrize(
    ("cpus", "settings", "threshold"),
    [
        (2, [], 60 * GB),
        (16, [], 2.5 * GB),
        (2, ["source.transforms=[pii]"], 0.2 * GB),
        (16, ["dedup.mode=minhash", "shuffle.mode=global"], 1.3 * GB),
        (2, [USER_CODE], 12e6),
    ],
)
def test_the_sizes_that_the_manual_gives(planned, cpus, settings, threshold):
    settings = [*settings, "source.block_bytes=2"]  # A block for each core.
    assert planned(*settings, cpus=cpus, text_bytes=0.9 * threshold).startswith("inline")
    assert planned(*settings, cpus=cpus, text_bytes=1.1 * threshold).startswith("on Ray")


def test_a_tokenizers_sample_counts_beside_the_shards(planned):
    trains = "tokenizer.name=null", "train_tokenizer.kind=bpe", "train_tokenizer.vocabulary_size=257"
    only, whole = "train_tokenizer.only=true", "train_tokenizer.sample_bytes=null"
    assert planned(*trains, only, text_bytes=1000 * GB).startswith("inline")
    assert planned(*trains, only, whole, text_bytes=1000 * GB).startswith("on Ray")
    assert planned(*trains, whole, "budget.tokens=2", text_bytes=1000 * GB).startswith("on Ray")


def test_a_budget_makes_a_large_input_a_small_job(planned, monkeypatch):
    monkeypatch.setattr(placement, "PLAIN", placement.Pace(seconds=1e11, in_python=1))
    assert planned().startswith("on Ray")
    monkeypatch.setattr(placement, "LONG_JOB_SECONDS", 1000)
    assert planned("budget.tokens=2").startswith("inline")


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step\n", {"job/memory.max": "1000", "job/step/memory.max": "max", "cpu.max": "50 100"}),
        (
            "4:memory:/hidden\n3:cpu,cpuacct:/job\n",
            {
                "memory/memory.limit_in_bytes": "1000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "9",
            }
            | {"cpu/job/cpu.cfs_quota_us": "50", "cpu/job/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_the_limits_of_cgroups_count(tmp_path, monkeypatch, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.rstrip() + "\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert (machine.allowed_cpus(), machine.allowed_memory()) == (1, 1000)
