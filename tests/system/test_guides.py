"""Each guide in docs/guides/, followed from top to bottom on small made-up data.

Every `sh` and `python` block runs as it is written, apart from the names and sizes that its test replaces.
Most guides run inline, and on Ray only with `-m exhaustive`.

A block after "Save this as" is saved under that name instead. A `text` block shows what the commands print.
"""

import gzip
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from tests.support import classifiers, fasttext_models, warcs
from tests.support.cluster import running_cluster
from tests.support.code import PACKAGES, QWEN, library_files
from tests.support.hub import TOKEN, Hub
from tests.support.inputs import write
from tests.support.jobs import Output, prose, write_jsonl, write_parquet
from tests.support.material import CACHE, GPT2, ROOT, hub_file, needs_torch
from tests.support.s3 import free_ports
from tests.support.text import texts as texts_of

GUIDES = ROOT / "docs/guides"
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

IMPOSSIBLE_HERE = {
    "cluster": [
        # These start and stop machines on AWS.
        [
            "ray get-auth-token --generate",
            "ray up cluster.yaml",
            "ray dashboard cluster.yaml",
            "ray down cluster.yaml",
        ],
        # test_slurm.py runs this script.
        ["sbatch --nodes=8 deploy/slurm.sbatch source.path=/shared/corpus output.uri=/shared/tokens"],
    ],
}
"""The blocks that are not run, by guide. Each is listed as its commands."""

WEB = prose(400)
STORIES = prose(400, seed=1)
END_OF_TEXT = 50256
TOKENIZERS = [GPT2, "HuggingFaceTB/SmolLM2-135M", "google/gemma-3-270m", "bigcode/starcoderbase-1b"]
"""The local Hub serves GPT-2's files under each of these names."""


@dataclass
class Reader:
    """Someone who follows a guide, in an empty folder."""

    folder: Path
    environment: dict
    is_inline: bool = False

    def follow(self, guide, replacements):
        """Run all the blocks of a guide, and return what they printed."""
        page = (GUIDES / f"{guide}.md").read_text()
        if self.is_inline:
            page = page.replace("shardmill prepare ", "shardmill prepare execution.mode=inline ")
        for old, new in replacements.items():
            assert old in page, f"the guide no longer contains {old}"
            page = page.replace(old, new)
        assert page.count("```") == 2 * len(BLOCK.findall(page)), "a block was not recognised"
        printed, last_printed, skipped = "", "", []
        for block in BLOCK.finditer(page):
            language, code = block.groups()
            commands = [line.partition("#")[0].strip() for line in code.splitlines()]
            if commands in IMPOSSIBLE_HERE.get(guide, []):
                skipped.append(commands)
            elif language == "text":
                # The figures depend on the data, so only the label that begins each line is compared.
                assert labels(code) <= labels(last_printed), last_printed
            elif saved := re.search(
                r"Save this as `([^`]+)`(?:(?!```).)*\Z", page[: block.start()], re.DOTALL
            ):
                name = saved[1]
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name).write_text(code)
            else:
                last_printed = self.run(language, code)
                printed += last_printed
        assert skipped == IMPOSSIBLE_HERE.get(guide, [])
        return printed

    def run(self, language, code):
        if language == "sh":
            # A changed block of cloud commands must fail the test, not run.
            allowed = ("shardmill ", "ray job submit ")
            assert all(line.startswith(allowed) for line in code.replace("\\\n", "").splitlines()), code
            command = ["bash", "-e", "-c", code]
        else:
            assert language == "python", f"a block that is neither run nor listed as impossible:\n{code}"
            command = [sys.executable, "-c", code]
        environment = os.environ | self.environment
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def output(self, name):
        return Output(self.folder / "out" / name)


def labels(text):
    return {line.split()[0] for line in text.splitlines() if line.strip()}


def gpt2_tokens(documents):
    """The reference tokenizer's ids, with an end token after each document."""
    encodings = Tokenizer.from_file(str(hub_file(GPT2))).encode_batch(documents)
    return [token for encoding in encodings for token in (*encoding.ids, END_OF_TEXT)]


def like_fineweb(documents):
    """The files of a data set that has these documents in each of two configs."""
    configs = [
        {"config_name": name, "data_files": [{"split": "train", "path": "data/*"}]}
        for name in ("sample-10BT", "CC-MAIN-2014-49")
    ]
    table = pa.table({"text": documents, "int_score": [3] * len(documents)})
    pq.write_table(table, parquet := pa.BufferOutputStream())
    return {
        "README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode(),
        "data/000.parquet": parquet.getvalue().to_pybytes(),
    }


@pytest.fixture(scope="module")
def hub():
    hub = Hub()
    gpt2 = {name: hub_file(GPT2, name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")}
    for name in TOKENIZERS:
        hub.add(name, gpt2, kind="model")
    for name in ("fineweb", "fineweb-edu"):
        hub.add(f"HuggingFaceFW/{name}", like_fineweb(WEB))
    stories = {"train": STORIES, "valid": STORIES[:20]}
    files = {
        f"TinyStoriesV2-GPT4-{split}.txt": "<|endoftext|>".join(texts).encode()
        for split, texts in stories.items()
    }
    hub.add("roneneldan/TinyStories", files)
    yield hub
    hub.close()


@pytest.fixture(scope="module")
def environment(hub, s3_server, tmp_path_factory):
    """The variables that lead a command to this Python, the local Hub and the local S3 server."""
    return hub.environment(tmp_path_factory.mktemp("hf")) | {
        "HF_TOKEN": TOKEN,
        "AWS_ENDPOINT_URL": s3_server.endpoint,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


@pytest.fixture(scope="module")
def jobs_cluster(environment):
    """A cluster with the Jobs API, whose workers have those variables too. It saves each job starting Ray."""
    ports = dict(zip(("dashboard_port", "dashboard_agent_listen_port"), free_ports(2), strict=True))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        with running_cluster(num_cpus=1, include_dashboard=True, **ports) as cluster:
            yield cluster


@pytest.fixture(params=["inline", pytest.param("ray", marks=pytest.mark.exhaustive)])
def reader(request, tmp_path, environment):
    """As they are written, its commands each start a Ray of their own. That takes most of their time."""
    return Reader(tmp_path, environment, is_inline=request.param == "inline")


@pytest.fixture
def reader_on_cluster(tmp_path, environment, jobs_cluster):
    return Reader(tmp_path, environment | jobs_cluster.environment)


def test_every_guide_has_a_test():
    for guide in GUIDES.glob("*.md"):
        assert f"test_{guide.stem.replace('-', '_')}" in globals()


@needs_torch
def test_own_files(reader):
    write_parquet(reader.folder / "corpus/web.parquet", WEB)
    write_jsonl(reader.folder / "books.jsonl", [{"content": text} for text in STORIES[:9]])
    printed = reader.follow("own-files", {"--at 1M": "--at 1k"})

    corpus = reader.output("corpus")
    for split in ("train", "val"):
        rows = [entry["row"] for entry in corpus.index() if entry["split"] == split]
        assert rows
        assert corpus.tokens(split) == gpt2_tokens([WEB[row] for row in rows])
    assert sorted(entry["row"] for entry in corpus.index()) == list(range(len(WEB)))
    steps = -(-(len(corpus.tokens()) // 1025) // 8)
    assert f"trained for {steps} steps on inputs of 1024 tokens" in printed
    assert f"is the id {corpus.tokens()[1000]}," in printed
    assert reader.output("books").tokens() == gpt2_tokens(STORIES[:9])
    assert (reader.folder / "out/books/train_000.idx").exists()


def test_python(reader_on_cluster, jobs_cluster):
    folder = reader_on_cluster.folder
    write_parquet(folder / "corpus/web.parquet", WEB)
    printed = reader_on_cluster.follow("python", {})

    kept = [text for text in WEB if len(text) >= 100]
    corpus = reader_on_cluster.output("python")
    assert sorted(WEB[entry["row"]] for entry in corpus.index()) == sorted(kept)
    assert len(corpus.tokens("train") + corpus.tokens("val")) == len(gpt2_tokens(kept))
    assert reader_on_cluster.output("frame").tokens() == gpt2_tokens(["A good story.", "Another story."])
    assert reader_on_cluster.output("no-casino").tokens() == gpt2_tokens(["A good story."])
    assert reader_on_cluster.output("no-casino").manifest["documents"]["dropped"] == {"spam": 1}
    assert re.search(r"tokens: \{'val': 10000, 'train': \d+\}\nrefused: budget.token is not a key", printed)

    script = BLOCK.search((GUIDES / "python.md").read_text())[2]
    (folder / "job").mkdir()
    (folder / "job/main.py").write_text(
        script.replace('"corpus/"', f'"{folder}/corpus"').replace('"out/python"', f'"{folder}/out/submitted"')
    )
    address = f"http://{jobs_cluster.nodes.head_node.webui_url}"
    reader_on_cluster.run("sh", f"ray job submit --address {address} --working-dir job -- python main.py")
    assert reader_on_cluster.output("submitted").hashes() == corpus.hashes()


def test_hub_dataset(reader, hub):
    printed = reader.follow("hub-dataset", {"train_tokens=10M": "train_tokens=10k", "=30M": "=30k"})

    output = reader.output("fineweb")
    assert output.tokens() == gpt2_tokens(WEB)[:10_000]
    name = "HuggingFaceFW/fineweb"
    assert output.manifest["input"]["commits"] == {name: hub.repositories["dataset", name].head}
    assert re.search(r"train +about 30\S* tokens", printed)
    assert list(output.folder.parent.iterdir()) == [output.folder], "plan must write nothing"


def test_own_transform(reader_on_cluster):
    pages = [
        {"text": f" {text}\n", "url": f"https://{['a.org', 'casino.com', 'poker.com'][at % 3]}/{at}"}
        for at, text in enumerate([*WEB[:30], "zzz qqq"])
    ]
    write_jsonl(reader_on_cluster.folder / "pages.jsonl", pages)
    (reader_on_cluster.folder / "words.txt").write_text("\n".join(" ".join(WEB).split()))
    printed = reader_on_cluster.follow("own-transform", {})

    clean, scored = reader_on_cluster.output("no-spam"), reader_on_cluster.output("scored")
    kept = [page["text"].strip() for page in pages if "casino" not in page["url"]]
    assert clean.tokens() == gpt2_tokens(kept)
    assert clean.manifest["documents"]["dropped"] == {"spam": 10}
    assert "10 spam" in printed
    assert scored.tokens() == gpt2_tokens([page["text"] for page in pages[:30]])
    assert scored.manifest["documents"]["dropped"] == {"unknown_words": 1}


def test_tuning_filters(reader):
    texts = [
        warcs.ARTICLE,
        "Page not found.",
        "1999 2000 2001 the of " * 20,
        "hello " * 60,
        f"{warcs.ARTICLE} " * 120,
    ]
    texts = [texts[at] for at in (0, 2, 3, 4, 0, 0, 0, 1)]
    write_jsonl(
        reader.folder / "corpus/pages.jsonl", [{"id": f"doc-{at}", "text": t} for at, t in enumerate(texts)]
    )
    printed = reader.follow("tuning-filters", {})

    assert "pages.jsonl 7 'Page not found.'" in printed
    assert (
        "pages.jsonl, row 7: dropped by gopher_quality as gopher_short_doc\n  words: 3, under 50" in printed
    )


def test_duplicates(reader):
    write_jsonl(reader.folder / "pages/a.jsonl", [*WEB[:9], f"{max(WEB[:9], key=len)} Share this."])
    printed = reader.follow("duplicates", {})

    assert f"row 9 of a.jsonl repeats row {WEB.index(max(WEB[:9], key=len))} of a.jsonl" in printed
    assert reader.output("unique").tokens() == gpt2_tokens(WEB[:9])


def test_decontamination(reader, hub):
    long = [text for text in WEB if len(text.split()) > 30]
    configs = [
        {"config_name": name, "data_files": [{"split": "test", "path": "t.jsonl"}]} for name in ("main", "x")
    ]
    card = f"---\nconfigs: {json.dumps(configs)}\n---\n"
    hub.add("openai/gsm8k", {"README.md": card.encode(), "t.jsonl": json.dumps({"answer": long[0]}).encode()})
    write_jsonl(reader.folder / "exam.jsonl", [{"id": "q1", "question": long[1]}])
    write_parquet(reader.folder / "corpus/web.parquet", WEB)
    printed = reader.follow("decontamination", {})

    assert reader.output("decontaminated").tokens() == gpt2_tokens([t for t in WEB if t not in long[:2]])
    assert reader.output("all").tokens() == gpt2_tokens(WEB)
    assert f"web.parquet {WEB.index(long[0])} openai/gsm8k:main: line 1" in printed
    assert "exam: 1 of 1 item (100.0%), in 1 kept document" in printed


def test_mixture(reader):
    folder = reader.folder
    write_parquet(folder / "code/a.parquet", {"source_code": prose(100, seed=2)})
    (folder / "stories.txt").write_text("<|endoftext|>".join(STORIES[:20]))
    reader.follow("mixture", {"train_tokens: 10M": "train_tokens: 30k"})

    sources = reader.output("blend").manifest["sources"]
    shares = {name: source["tokens"]["train"] for name, source in sources.items()}
    assert shares == {"web": 21_000, "code": 3_000, "stories": 6_000}
    assert [name for name, source in sources.items() if source["repeated_tokens"]] == ["stories"]


@needs_torch
def test_phases(reader):
    write_parquet(reader.folder / "web/a.parquet", WEB)
    write_parquet(reader.folder / "code/a.parquet", {"source_code": prose(100, seed=2)})
    (reader.folder / "stories.txt").write_text("<|endoftext|>".join(STORIES))
    fresh = prose(30, seed=3)
    write_jsonl(reader.folder / "new-crawl/a.jsonl", [*WEB, *fresh])
    sizes = {
        "200k": "3k",
        "100k": "2k",
        "50k": "2k",
        "=20M": "=12k",
        "=3M": "=6k",
        "--step 10000": "--step 6",
    }
    printed = reader.follow("phases", sizes | {"  .../": f"  {reader.folder}/"})

    stable, anneal, new = map(reader.output, ("stable", "anneal", "new"))
    assert stable.tokens("val") == anneal.tokens("val")
    used = [(row["source"], row["row"]) for row in stable.index()]
    used += [(row["source"], row["row"]) for row in anneal.index() if row["split"] == "train"]
    used += [("web", row["row"]) for row in new.index()]
    assert len(used) == len(set(used))
    assert {row for source, row in used if source == "web"} == set(range(len(WEB) + len(fresh)))
    assert "Step 6 has 2 windows on 1 rank." in printed


def test_cluster(environment, jobs_cluster, s3_server, tmp_path):
    reader, bucket = Reader(tmp_path, environment), s3_server.new_folder()
    s3_server.upload(write_jsonl(tmp_path / "a.jsonl", WEB), f"{bucket}/corpus/a.jsonl")
    address = f"http://{jobs_cluster.nodes.head_node.webui_url}"
    reader.follow("cluster", {"http://127.0.0.1:8265": address, "s3://my-bucket": bucket})

    once = Output(s3_server.download(f"{bucket}/tokens", tmp_path / "once"))
    nightly = Output(s3_server.download(f"{bucket}/nightly", tmp_path / "nightly"))
    assert once.tokens() == gpt2_tokens(WEB)
    assert nightly.hashes() == once.hashes()
    assert any(name.endswith(".part") for name in s3_server.names(f"{bucket}/scratch"))


@needs_torch
def test_canonical_mask(reader):
    write_parquet(reader.folder / "corpus/web.parquet", WEB)
    printed = reader.follow("canonical-mask", {})

    plain, masked = map(float, re.findall(r"the mask: +([\d.]+|inf)$", printed, re.MULTILINE))
    assert masked < plain
    with_shards, alone = (
        np.load(reader.folder / f"out/{name}/canonical_mask.npy", "r") for name in ("masked", "mask")
    )
    assert np.array_equal(with_shards, alone)
    t, he = 256, 258  # The guide's example: " t" and "he".
    assert alone[t, he // 8] >> he % 8 & 1


@needs_torch
def test_classifier(reader, hub):
    texts, edu = WEB[:20], classifiers.save_tiny_model(reader.folder / "edu")
    dclm = fasttext_models.train(reader.folder / "dclm.bin", [("hq", texts[0]), ("cc", texts[1])] * 20)
    files = {path.name: path.read_bytes() for path in edu.iterdir()}
    hub.add("HuggingFaceFW/fineweb-edu-classifier", files, kind="model")
    hub.add(
        "mlfoundations/fasttext-oh-eli5", {"a.bin": dclm.read_bytes(), "config.json": b"{}"}, kind="model"
    )
    write_jsonl(reader.folder / "pages.jsonl", texts)
    scores = classifiers.reference_logits(edu, texts)[:, 0].tolist()
    high, low = np.quantile(scores, [0.75, 0.25])
    thresholds = {"min_score=2.51": f"min_score={high:f}", "min_score=1.5": f"min_score={low:f}"}
    reader.follow("classifier", thresholds)

    for name, least in {"edu": high, "edu-2": low}.items():
        kept = [text for text, score in zip(texts, scores, strict=True) if score >= least]
        assert reader.output(name).tokens() == gpt2_tokens(kept)
    assert len(list((reader.folder / "out/.shardmill-scores").rglob("*.scores"))) == 1
    assert reader.output("dclm").manifest["documents"]["dropped"]["low_score"] >= 1


def test_whole_job(reader):
    """test_whole_job.py runs these commands on real data and a cluster, and checks far more."""
    folder, question = reader.folder / "out", "How many sheep are left if four of the nine have run away"
    write(folder / "warcs/a.warc.gz", warcs.crawl([*[warcs.ARTICLE] * 2, f"{warcs.ARTICLE} {question}?"]))
    write(folder / "stories.txt", "<|endoftext|>".join(STORIES))
    write_jsonl(folder / "exam.jsonl", [{"question": question}])
    write_jsonl(
        folder / "conversations/a.jsonl", [{"prompt": q, "response": "Five."} for q in [question, *WEB]]
    )
    sizes = {"=8192": "=300", "50k": "1k", "=2M": "=9k", "=1M": "=3k"}
    one_page = {"val_tokens: 100k": "val_tokens: 0, max_passes: 99", "web.weight=50": "web.weight=0"}
    reader.follow("whole-job", {"s3://my-bucket": "out", **sizes, **one_page})

    assert reader.output("clean").manifest["documents"]["dropped"] == {"contaminated": 1, "duplicate": 1}
    assert reader.output("anneal").manifest["documents"]["dropped"]["used_before"] > 1
    assert reader.output("anneal").tokens("val") == reader.output("stable").tokens("val")
    assert reader.output("chat").manifest["documents"]["dropped"] == {"contaminated": 1}


def test_crawl(reader, hub):
    folder, dump = reader.folder, "crawl-data/CC-MAIN-2024-22"
    data = warcs.crawl([warcs.ARTICLE, f"{warcs.ARTICLE} Write to ann@mail.org about it.", WEB[1]])
    write(folder / "warcs/a.warc.gz", data)
    write(folder / "blocked.txt", "site0.test\n")
    hub.serve(f"{dump}/a.warc.gz", data)
    hub.serve(f"{dump}/warc.paths.gz", gzip.compress(f"{dump}/a.warc.gz\n".encode()))
    model = fasttext_models.train(folder / "lid.bin", [("en", warcs.ARTICLE), ("fr", WEB[1])] * 20)
    reader.environment = reader.environment | {"COMMON_CRAWL_URL": hub.serve("", b"")}
    inline = {"recipe=crawl": "recipe=crawl execution.mode=inline"}
    place = "https://dl.fbaipublicfiles.com/fasttext/supervised-models/lid.176.bin"
    reader.follow("crawl", inline | {place: hub.serve("lid.176.bin", model.read_bytes())})

    assert reader.output("crawl").manifest["documents"]["dropped"] == {"language": 1, "near_duplicate": 1}
    assert reader.output("dump").tokens() == reader.output("crawl").tokens()
    assert reader.output("my-crawl").tokens() == gpt2_tokens(
        [f"{warcs.ARTICLE} Write to ann@mail.org about it."]
    )
    steps = reader.output("my-crawl").manifest["recipe"]["source"]["transforms"]
    assert [step["name"] for step in steps[:2]] == ["url", "extract"]
    assert reader.output("like_datatrove").manifest["documents"]["kept"] == 1


def test_datatrove(reader):
    if not (CACHE / "readers").exists():
        pytest.skip("datatrove is absent: run `make test-tools`")
    texts = [warcs.ARTICLE, "Too short.", f"First. {warcs.ARTICLE}", f"{warcs.ARTICLE} Last."]
    write_parquet(reader.folder / "corpus/web.parquet", {"text": texts, "score": [3, 3, 2, 4]})
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(CACHE / "readers")])
    reader.environment = reader.environment | {"PYTHONPATH": os.pathsep.join(paths)}
    reader.follow("datatrove", {})

    assert reader.output("ours").tokens() == gpt2_tokens([texts[0], texts[3]])
    for suffix in ("ds", "ds.index"):
        (theirs,) = reader.folder.glob(f"out/theirs/*.{suffix}")
        assert theirs.read_bytes() == (reader.folder / f"out/ours/train_000.{suffix}").read_bytes()


def test_stand_alone_scripts(reader):
    columns = {
        "source_code": WEB[:20],
        "llvm_ir": STORIES[:20],
        "source_dataset": ["sltrans", "stack_llvm"] * 10,
    }
    write_parquet(reader.folder / "ir_dataset.parquet", columns)
    reader.follow("stand-alone-scripts", {"recipe=gemma\n": "recipe=gemma split.val_tokens=1k\n"})

    expected = {
        "fineweb_edu": {"train_000.bin", "val_000.bin"},
        "gemma": {"train_000.npy", "val.npy", "unigram_counts.npy"},
        "ircoder": {"train.parquet"},
        "tinystories": {"train.bin", "val.bin", "tok4096.model"},
        "mask": {"canonical_mask.npy"},
    }
    for recipe, names in expected.items():
        assert names <= {file["name"] for file in reader.output(recipe).manifest["files"]}
    gemma = reader.output("gemma")
    assert gemma.tokens("val") + gemma.tokens("train") == gpt2_tokens(WEB)


def test_chat(reader, hub):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    names = "tokenizer.json", "tokenizer_config.json"
    hub.add(model, {name: hub_file(model, name).read_bytes() for name in names}, kind="model")
    printed = reader.follow("chat", {})

    assert "There are 1,440.<|im_end|>\n" in printed
    assert "rain tool_calls_omitted" in printed
    assert pq.read_table(reader.folder / "out/sft/train_000.parquet").num_rows == 2
    (lengths,) = pq.read_table(reader.folder / "out/packed/train_000.parquet")["seq_lengths"].to_pylist()
    assert len(lengths) == 2


def test_code(reader, hub):
    model = "Qwen/Qwen2.5-Coder-1.5B"
    files = {name: hub_file(GPT2, name).read_bytes() for name in ("tokenizer.json", "tokenizer_config.json")}
    tokenizer = Tokenizer.from_buffer(files["tokenizer.json"])
    tokenizer.add_tokens([*QWEN, "<|repo_name|>", "<|file_sep|>"])
    hub.add(model, files | {"tokenizer.json": tokenizer.to_str().encode()}, kind="model")
    write_jsonl(reader.folder / "stack/a.jsonl", library_files())
    reader.follow("code", {})

    for name in ("files", "smol"):
        holes = reader.output(name).manifest["notes"]["fim_holes"]
        assert holes == pytest.approx(len(library_files()) / 2, rel=0.3)
    assert reader.output("files").tokens().count(tokenizer.token_to_id(QWEN[2])) == holes
    joined = reader.output("repositories")
    assert joined.manifest["documents"]["kept"] == len(PACKAGES)
    tokens = joined.tokens() + joined.tokens("val")
    assert tokens.count(tokenizer.token_to_id("<|file_sep|>")) == len(library_files())


def test_clean_text(reader):
    write_parquet(reader.folder / "corpus/web.parquet", {"text": WEB * 2, "year": [1999] * 2 * len(WEB)})
    printed = reader.follow("clean-text", {})

    assert "['text', 'id', 'token_count', 'year']" in printed
    clean, tokens = reader.output("clean"), reader.output("clean-tokens")
    assert clean.names("val") + clean.names("train") == ["validation_000.jsonl.zst", "train_000.jsonl.zst"]
    long_enough = [text for text in WEB if len(gpt2_tokens([text])) >= 20]
    assert sorted(texts_of(clean, "val") + texts_of(clean)) == sorted(long_enough)
    for split in ("train", "val"):
        assert tokens.tokens(split) == gpt2_tokens(texts_of(clean, split))


def test_tokenizer(reader):
    write_parquet(reader.folder / "corpus/web.parquet", WEB)
    write_jsonl(reader.folder / "books/stories.jsonl", STORIES)
    printed = reader.follow("tokenizer", {"32768": "1000"})
    assert "<|endoftext|> <pad>" in printed
    encodings = Tokenizer.from_file(str(reader.folder / "out/mine/tokenizer.json")).encode_batch(WEB)
    assert reader.output("tokens").tokens() == [id_ for each in encodings for id_ in (*each.ids, 0)]
    web, books = reader.output("mixed").manifest["tokenizer"]["trained_on"]["sources"]
    assert web["text_bytes"] / books["text_bytes"] == pytest.approx(4, rel=0.05)
