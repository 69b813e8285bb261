"""What is particular to `execution.mode=inline`: its threads."""

import signal
import subprocess
import sys
import threading

import pytest

from tests.support.jobs import job_arguments, prepare, prose, write_jsonl
from tests.support.processes import wait_until

pytestmark = pytest.mark.slow

SMALL = ["source.block_bytes=2000", "output.shard_tokens=10k"]
STALLING = """
import pathlib, sys, time
from prep.encode.blocks import BlockEncoder
from ray_jobs.cli import run

mark = pathlib.Path(sys.argv.pop(1))
BlockEncoder._make = lambda *_: (mark.touch(), time.sleep(3600))
run()
"""


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", prose(300))


def only_on_the_main_thread(text):
    assert threading.current_thread() is threading.main_thread()
    return text


def test_threads_decide_no_byte(source, tmp_path):
    settings = [*SMALL, "dedup.mode=exact", "shuffle.mode=block", "budget.tokens=80k"]
    one, many = (prepare(source, tmp_path / f"{n}", *settings, f"execution.workers={n}") for n in (1, 5))
    assert one.hashes() == many.hashes()
    assert not (many.folder / ".scratch").exists()


def test_threads_share_what_they_have_scanned_of_a_file(tmp_path):
    documents = [f"document {number}" for number in range(6000)]
    (source := tmp_path / "a.csv").write_text("\n".join(["text", *documents]))
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        output = prepare(source, tmp_path / "out", "source.block_bytes=300", "execution.workers=6")
    finally:
        sys.setswitchinterval(usual)
    assert output.documents() == documents


def test_a_users_function_stays_on_the_main_thread(source, tmp_path):
    function = "source.normalize.function=tests.prep.test_runner:only_on_the_main_thread"
    assert prepare(source, tmp_path / "out", *SMALL, function, "execution.workers=3").documents() == prose(
        300
    )


def test_an_interrupt_does_not_wait_for_a_stalled_thread(source, tmp_path):
    job = job_arguments(source, tmp_path / "out", *SMALL, "execution.workers=2")
    process = subprocess.Popen([sys.executable, "-c", STALLING, tmp_path / "stalled", *job])
    try:
        wait_until((tmp_path / "stalled").exists, process)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
    finally:
        process.kill()
    assert prepare(source, tmp_path / "out", *SMALL).documents() == prose(300)
