"""The jobs of docs/guides/whole-job.md on real data, on two Ray nodes and from S3 to S3, while nodes die.

Run it after a change to the Ray runner: `pytest -m exhaustive -s tests/system/test_whole_job.py`.
"""

import contextlib
import gzip
import html
import json
import math
import re
import shlex
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from prep.shape import exchange
from tests.support import warcs
from tests.support.cluster import NODE, QUICK_HEALTH_CHECKS, running_cluster
from tests.support.jobs import Output, shardmill, shardmill_process, write_jsonl
from tests.support.material import ROOT, needs_torch
from tests.support.processes import start, wait_until
from tests.support.s3 import free_ports

pytestmark = [pytest.mark.exhaustive, needs_torch]

GUIDE = ROOT / "docs/guides/whole-job.md"
SMALL_BLOCKS = ["source.block_bytes=1MiB", "output.shard_tokens=500k"]
FOR_BOTH_NODES = {
    "clean": SMALL_BLOCKS,
    "tokenizer": SMALL_BLOCKS[:1],
    "web": SMALL_BLOCKS,
    "stable": SMALL_BLOCKS,
    "anneal": SMALL_BLOCKS,
    "chat": ["source.block_bytes=100_000", "output.shard_tokens=200k"],
}
"""By output, in the guide's order: the settings that cut a small job into enough blocks and shards."""
PLANTED = 50
"""Of each kind: copies, near-copies, pages with a question of the exam, and conversations with one."""
END_OF_TEXT = 0


def read_jsonl(path):
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]


def write_input(corpus, folder):
    """Real pages, stories and conversations, and among them the documents that must be dropped."""
    shutil.copytree(corpus / "crawl/pages", folder / "warcs", copy_function=shutil.copyfile)
    (folder / "warcs").chmod(0o755)
    shutil.copyfile(corpus / "stories/TinyStories-train.txt", folder / "stories.txt")
    exam = read_jsonl(corpus / "crawl/benchmarks/gsm8k_test.jsonl.gz")
    write_jsonl(folder / "exam.jsonl", exam)
    questions = [item["question"] for item in exam]

    texts = pq.read_table(corpus / "web/web_000.parquet")["text"].to_pylist()
    texts = [text for text in texts if 1500 < len(text) < 20_000]
    originals, others = texts[:-PLANTED], texts[-PLANTED:]
    sites = {
        "a-original": originals,
        "b-copy": originals[:PLANTED],
        "c-near": [f"{text}\nOne of our readers has sent us this page." for text in originals[:PLANTED]],
        "d-leak": [f"{text}\n{question}" for text, question in zip(others, questions, strict=False)],
    }
    for site, pages in sites.items():
        bodies = (warcs.page("</p><p>".join(map(html.escape, page.splitlines()))) for page in pages)
        records = (warcs.response(body, url=f"http://{site}.test/{at}") for at, body in enumerate(bodies))
        (folder / f"warcs/{site}.warc.gz").write_bytes(warcs.by_record(records))

    conversations = read_jsonl(corpus / "chat/messages_oasst_en.jsonl.gz")
    write_jsonl(folder / "conversations/real.jsonl", conversations)
    write_jsonl(folder / "conversations/leaked.jsonl", exam[:PLANTED])
    return questions, [each["messages"] for each in conversations]


def guides_jobs(place, folder):
    """Save the guide's files in the folder. Return each job's arguments, by the name of its output."""
    page = GUIDE.read_text().replace("s3://my-bucket", str(place))
    for name, content in re.findall(r"Save this as `(.+?)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    commands = re.findall(r"^shardmill (prepare .*)", page.replace("\\\n", ""), re.MULTILINE)
    jobs = zip(FOR_BOTH_NODES.items(), commands, strict=True)
    return {name: [*shlex.split(command), *settings] for (name, settings), command in jobs}


@pytest.fixture
def nodes(s3, monkeypatch, tmp_path):
    for name, value in QUICK_HEALTH_CHECKS.items():
        monkeypatch.setenv(name, value)
    # The agent chooses its own port, since that of a start that has timed out may still hold one.
    ports = {"dashboard_port": free_ports(1)[0], "dashboard_agent_listen_port": 0}
    with running_cluster(num_cpus=1, include_dashboard=True, **ports) as cluster:
        yield TwoNodes(cluster, tmp_path)


@dataclass
class TwoNodes:
    cluster: object
    folder: Path

    def __post_init__(self):
        self.add_worker()

    def add_worker(self):
        """Like another machine, it does not see what the head has compiled or downloaded."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHARDMILL_CACHE", str(self.folder / "workers-cache"))
            self.worker = self.cluster.add_node(num_cpus=1, **NODE)

    def kill_worker(self):
        self.cluster.kill_node(self.worker)

    def run(self, arguments, folder):
        return start(*arguments, env=self.cluster.environment, cwd=folder)

    def submit(self, arguments, folder):
        ray = str(Path(sys.executable).with_name("ray"))
        address = f"http://{self.cluster.nodes.head_node.webui_url}"
        command = [ray, "job", "submit", "--address", address, "--working-dir", ".", "--", sys.executable]
        return start("-m", "ray_jobs.prepare", *arguments[1:], command=command, cwd=folder)


def has_actor(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    for worker in raylet.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "MapWorker" in str(worker.cmdline()):
                return True
    return False


def wait_for(condition, job):
    """Each look lists processes or files, so it is taken seldom. A new node first has to compile."""
    wait_until(lambda: time.sleep(0.3) or condition(), job, seconds=900)


def finish(process):
    said = "".join(process.communicate(timeout=1800))
    print(said)
    assert process.returncode == 0, said
    assert "on Ray, since a cluster is attached" in said
    return said


def run_on_the_cluster(nodes, s3, bucket, folder):
    jobs = guides_jobs(bucket, folder)

    def stored(output):
        return s3.names(f"{bucket}/{output}")

    def files(output, suffix):
        return {name for name in stored(output) if name.endswith(suffix)}

    # The first node dies while the pool extracts pages, and the job ends on the head alone.
    crawl = nodes.submit(jobs["clean"], folder)
    wait_for(lambda: len(files("clean", ".part")) >= 8 and has_actor(nodes.worker), crawl)
    nodes.kill_worker()
    print(f"A node was killed with {len(files('clean', '.part'))} parts of the crawl stored.")
    assert "A worker was lost with its node" in finish(crawl)
    nodes.add_worker()

    for name in ("tokenizer", "web", "stable"):
        finish(nodes.run(jobs[name], folder))

    # The second dies among plain tasks, once the shuffle has begun. Its replacement joins the running job.
    anneal = nodes.submit(jobs["anneal"], folder)
    wait_for(lambda: files("anneal", ".part"), anneal)
    from_reading_the_first_phase = files("anneal", exchange.SUFFIX)
    wait_for(lambda: files("anneal", exchange.SUFFIX) - from_reading_the_first_phase, anneal)
    nodes.kill_worker()
    assert "manifest.json" not in stored("anneal")
    print(f"A node was killed with {len(stored('anneal'))} files of the second phase stored.")
    nodes.add_worker()
    finish(anneal)

    finish(nodes.run(jobs["chat"], folder))


def documents(output, split="train"):
    """As tuples of ids, without the end token. What follows the last end token was cut by the budget."""
    tokens = np.array(output.tokens(split))
    return [tuple(piece[:-1]) for piece in np.split(tokens, np.flatnonzero(tokens == END_OF_TEXT) + 1)[:-1]]


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def check_corpus(clean, questions):
    pages = pq.read_table([clean.folder / name for name in clean.names("train")]).to_pylist()
    urls = {page["url"] for page in pages}
    kept_originals = [at for at in range(PLANTED) if f"http://a-original.test/{at}" in urls]
    assert len(kept_originals) > PLANTED / 2
    assert not urls & {f"http://{site}.test/{at}" for site in ("b-copy", "c-near") for at in kept_originals}
    assert len({page["text"] for page in pages}) == len(pages)
    everything = words(" ".join(page["text"] for page in pages))
    assert not [question for question in questions[:PLANTED] if words(question) in everything]
    counts = clean.manifest["documents"]
    assert counts["dropped"]["contaminated"] > PLANTED / 2
    assert counts["read"] == len(pages) + pq.read_table(clean.folder / "dropped").num_rows
    return [page["text"] for page in pages]


def check_phases(web, stable, anneal, stories):
    first, second, validation = documents(stable), documents(anneal), documents(stable, "val")
    assert (len(stable.tokens()), len(anneal.tokens())) == (2_000_000, 1_000_000)
    assert documents(anneal, "val") == validation
    assert not set(second) & set(first)
    assert not set(validation) & {*first, *second}
    origins = [
        {(row["source"], row["file"], row["row"]) for row in phase.index() if row["split"] == "train"}
        for phase in (stable, anneal)
    ]
    assert not origins[0] & origins[1]
    from_web = set(documents(web))
    for phase, share in ((first, 0.9), (second, 0.5)):
        tokens = sum(len(each) for each in phase if each in from_web)
        assert tokens / sum(map(len, phase)) == pytest.approx(share, abs=0.02)
        # A budget may cut one document of each source, which then runs into the next.
        assert sum(each not in from_web and each not in stories for each in phase) <= 2


def check_chat(chat, tokenizer, conversations):
    """The rows are the real conversations and no others, and only the replies are trained."""

    def expected(messages):
        text = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
        replies = (f"{each['content']}<|im_end|>" for each in messages if each["role"] == "assistant")
        return tokenizer.encode(text).ids, words("".join(replies))

    def found(row):
        trained = [label for label in row["labels"] if label != -100]
        return row["input_ids"], words(tokenizer.decode(trained, skip_special_tokens=False))

    rows = pq.read_table([chat.folder / name for name in chat.names("train") + chat.names("val")]).to_pylist()
    assert sorted(map(found, rows)) == sorted(map(expected, conversations))
    assert chat.manifest["documents"]["dropped"] == {"contaminated": PLANTED}


def check_training(bucket, vocabulary_size):
    outputs = [f"{bucket}/{name}" for name in ("stable", "anneal", "chat")]
    example = [sys.executable, ROOT / "examples/train_tiny.py"]
    result = shardmill_process(*outputs, command=example, env={"OMP_NUM_THREADS": "1"})
    print(result.out)
    assert result.code == 0, result.err
    losses = np.array(re.findall(r"validation loss: (\S+) before, (\S+) after", result.out), float)
    assert len(losses) == len(outputs)
    assert losses[0, 0] == pytest.approx(math.log(vocabulary_size), abs=0.5)
    assert losses[0, 1] < losses[0, 0] - 1
    assert all(after < before for before, after in losses)


def check_against_inline_jobs(outputs, bucket, local):
    for name, arguments in guides_jobs(local, local).items():
        with contextlib.chdir(local):
            result = shardmill(*arguments, "execution.mode=inline")
        assert result.code == 0, result
        # A transform's options are stored as they were typed, so the manifest has the exam's place.
        manifest = local / name / "manifest.json"
        manifest.write_text(manifest.read_text().replace(f"{local}/exam.jsonl", f"{bucket}/exam.jsonl"))
        assert outputs[name].hashes() == Output(local / name).hashes(), name


def test_from_a_crawl_to_a_model_on_two_nodes(corpus, s3, nodes, tmp_path):
    local, bucket = tmp_path / "local", s3.new_folder()
    questions, conversations = write_input(corpus, local)
    for path in filter(Path.is_file, local.rglob("*")):
        s3.upload(path, f"{bucket}/{path.relative_to(local)}")

    run_on_the_cluster(nodes, s3, bucket, tmp_path / "submitted")
    outputs = {name: Output(s3.download(f"{bucket}/{name}", tmp_path / name)) for name in FOR_BOTH_NODES}

    texts = check_corpus(outputs["clean"], questions)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer/tokenizer.json"))
    assert documents(outputs["web"]) == [tuple(each.ids) for each in tokenizer.encode_batch(texts)]
    stories = (local / "stories.txt").read_text().split("<|endoftext|>")
    stories = {tuple(each.ids) for each in tokenizer.encode_batch(stories)}
    check_phases(outputs["web"], outputs["stable"], outputs["anneal"], stories)
    check_chat(outputs["chat"], tokenizer, conversations)
    check_training(bucket, tokenizer.get_vocab_size())
    for name in outputs:
        assert (result := shardmill("verify", f"{bucket}/{name}")).code == 0, result
    check_against_inline_jobs(outputs, bucket, local)
