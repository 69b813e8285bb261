"""Large input, in a process whose CPU time is capped and whose peak memory is measured."""

import gzip
import json
import resource
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.inputs import SKEWED_FORMS, skewed_table
from tests.support.inputs import COMPRESSORS, FORMS, as_jsonl, exhaustive, table_of, write
from tests.support.jobs import Output, job_arguments, prose
from tests.support.material import GPT2

MiB = 1 << 20
MEASURED = """
import sys
from ray_jobs.cli import main
code = main(sys.argv[1:])
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
sys.exit(code)
"""


def capped(source, output, *overrides, code=0, cpu_seconds=120):
    """Run a job under a cap. Return its stderr, and its peak resident memory in MiB."""

    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
        resource.setrlimit(resource.RLIMIT_DATA, (6000 * MiB, 6000 * MiB))

    command = [sys.executable, "-c", MEASURED, *job_arguments(source, output, *overrides)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, check=False)
    assert done.returncode == code, done.stderr
    return done.stderr, int(done.stdout.split()[-1]) >> 10


@pytest.mark.parametrize(
    ("name", "start", "limit"),
    [
        ("a.jsonl.gz", b'{"text": "', 8 * MiB),
        exhaustive("a.jsonl.gz", b'{"text": "', None),
        exhaustive("a.json.zst", b'[{"text": "', None),
        exhaustive("a.csv.xz", b'text\n"', None),
        exhaustive("a.txt.bz2", b"", None),
    ],
)
def test_a_document_of_50_gib_in_a_small_file_is_refused_at_the_limit(tmp_path, name, start, limit):
    compress = COMPRESSORS[name.rpartition(".")[2]]
    source = write(tmp_path / name, compress(start) + compress(b"a" * 16 * MiB) * 3200)
    settings = ["source.on_error=skip"]
    if limit:
        settings.append(f"source.max_document_bytes={limit}")
    said, peak = capped(source, tmp_path / "out", *settings, code=2, cpu_seconds=60)
    assert f"it has over {limit or 256 * MiB:,} bytes" in said
    assert peak < 900


def write_repeats(path, text, rows):
    """One row group, whose dictionary hides its size."""
    texts = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])
    pq.write_table(pa.table({"text": texts}), path, row_group_size=rows, store_schema=False)
    return path


@pytest.mark.exhaustive
def test_a_row_group_over_2_gb_is_read_a_little_at_a_time(tmp_path):
    source = write_repeats(tmp_path / "a.parquet", "word " * 60_000, 7500)
    said, peak = capped(source, tmp_path / "out", "source.filter.max_characters=1", code=2)
    assert "7,500 read, 0 kept; dropped: 7,500 too_long" in said
    assert peak < 900


@pytest.mark.parametrize(
    ("form", "count", "overrides"),
    [
        ("dictionary.parquet", 40, ["source.filter.max_characters=99"]),
        exhaustive("dictionary.parquet", 128, []),
        *(exhaustive(form, 40, ["shuffle.mode=block"]) for form in SKEWED_FORMS),
    ],
)
def test_documents_of_40_mb_that_many_small_ones_follow(tmp_path, form, count, overrides):
    SKEWED_FORMS[form](skewed_table(count), source := tmp_path / form)
    _, peak = capped(source, tmp_path / "out", f"tokenizer.name={GPT2}", *overrides, cpu_seconds=600)
    documents = Output(tmp_path / "out").manifest["documents"]
    assert documents["kept"] + sum(documents["dropped"].values()) == count + 200_000
    assert peak * MiB < 1.5e9


@pytest.mark.exhaustive
def test_a_long_document_on_the_reference_engine(tmp_path):
    source = write(tmp_path / "a.txt", " word" * 8_000_000)
    settings = [f"tokenizer.name={GPT2}", "tokenizer.engine=reference"]
    _, peak = capped(source, tmp_path / "out", *settings, cpu_seconds=300)
    tokens = np.fromfile(tmp_path / "out/train_000.bin", np.uint16)
    assert (len(tokens), np.unique(tokens).tolist()) == (8_000_001, [1573, 50256])
    assert peak < 900


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "a.txt"])
def test_a_document_of_100_mb(tmp_path, name):
    source = write(tmp_path / name, FORMS[name](table_of([" word" * 20_000_000])))
    _, peak = capped(source, tmp_path / "out", f"tokenizer.name={GPT2}", cpu_seconds=300)
    tokens = np.fromfile(tmp_path / "out/train_000.bin", np.uint16)
    assert (len(tokens), np.unique(tokens).tolist()) == (20_000_001, [1573, 50256])
    assert peak < 2000


@pytest.mark.exhaustive
def test_a_compressed_file_of_3_gb_needs_no_more_memory_than_a_small_one(tmp_path):
    member = COMPRESSORS["zst"](as_jsonl(table_of(prose(25_000))))
    peaks = []
    for copies in (30, 300):
        source = write(tmp_path / f"{copies}.jsonl.zst", member * copies)
        peaks.append(capped(source, tmp_path / str(copies), f"tokenizer.name={GPT2}", cpu_seconds=600)[1])
        assert Output(tmp_path / str(copies)).manifest["documents"]["kept"] == 25_000 * copies
    assert peaks[1] < 1.25 * peaks[0]


@pytest.mark.exhaustive
def test_a_hundred_thousand_small_files(tmp_path):
    for number in range(100_000):
        write(
            tmp_path / f"in/{number:06}.jsonl.gz", gzip.compress(json.dumps({"text": str(number)}).encode())
        )
    capped(tmp_path / "in", tmp_path / "out", cpu_seconds=600)
    output = Output(tmp_path / "out")
    assert output.documents() == list(map(str, range(100_000)))
    assert output.run["parts_encoded"] == 196
