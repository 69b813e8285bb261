"""Small jobs that cover every mode and format of the first release, and how their outputs are hashed."""

import io
import json
import os
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq

from tests.support.jobs import sha256

HERE = Path(__file__).parent
INPUT_TIME_NS = 1_700_000_000 * 10**9
"""A job notices an input file's modification time, which git does not keep."""
INPUT_PLACEHOLDER = "/corpus"
"""Stands for the input's folder in the stored `run.json` files."""

COMMON = ["execution.mode=inline", "tokenizer.name=bytes.model"]
WEB = "source.path=web.jsonl source.block_bytes=4096 output.shard_tokens=3000"
LARGE = "source.path=large.jsonl source.block_bytes=1MiB"
GPT2 = "tokenizer.name=openai-community/gpt2"
EVERY_7TH = "split.mode=every_nth split.every=7"
MIXTURE = (
    "mixture.web.path=web.jsonl mixture.web.weight=3 mixture.web.filter.min.score=1 "
    "mixture.more.path=more.jsonl.gz mixture.more.weight=1 mixture.more.max_passes=3 "
    "source.block_bytes=4096 output.shard_tokens=3000"
)
NORMALIZE = (
    "source.normalize.line_ends=true source.normalize.control_characters=true "
    "source.normalize.unicode=NFKC source.normalize.white_space=true"
)
JOBS = {
    "defaults": f"source.path=web.jsonl {GPT2}",
    "raw": f"{WEB} {EVERY_7TH} unigram_counts.enabled=true",
    "llmc": f"{WEB} output.format=llmc split.mode=head split.val_tokens=1000 output.numbering=continuous",
    "llmc_uint32": f"{WEB} output.format=llmc output.dtype=uint32 output.digits=5 tokenizer.frame=both "
    "tokenizer.bos=2",
    "npy": f"{WEB} output.format=npy {EVERY_7TH} output.val_name=held_out budget.train_tokens=5000",
    "parquet": f"{WEB} output.format=parquet {EVERY_7TH}",
    "megatron": f"{WEB} output.format=megatron split.mode=hash split.fraction=0.2",
    "datatrove": f"{WEB} output.format=datatrove {GPT2} {EVERY_7TH} output.shard_tokens=1500",
    "olmo": f"{WEB} output.format=olmo budget.tokens=7000",
    "readers": "source.path=[table.parquet,table.arrow,table.json,table.csv,more.jsonl.gz,stories.txt] "
    "source.block_bytes=2048 shuffle.mode=block",
    "val_path": "source.path=stories.txt source.val_path=stories-val.txt shuffle.mode=global",
    "skip": "source.path=damaged.jsonl source.on_error=skip",
    "filters": f"{WEB} source.filter.min.score=1 source.filter.max.score=3 source.filter.drop_blank=false "
    "source.filter.one_of.language=[en,de] source.filter.none_of.site=[site3] "
    "source.filter.min_characters=20 source.filter.max_characters=300 source.id_column=title",
    "normalize": f"{WEB} {NORMALIZE} source.filter.min.score=2 shuffle.mode=block source.block_bytes=600",
    "function": f"{WEB} source.normalize.function=first_release_cleaning:shout source.on_error=skip",
    "template": f"{WEB} {GPT2} {NORMALIZE} source.template.column=language shuffle.mode=block "
    "source.template.cases.en={title}<|endoftext|>{text} source.template.cases.de={text}",
    "special_text": f"{WEB} {GPT2} tokenizer.special_text=control tokenizer.engine=reference",
    "block_shuffle": f"{WEB} shuffle.mode=block shuffle.seed=7 {EVERY_7TH} budget.tokens=6000",
    "global_shuffle": f"{WEB} shuffle.mode=global split.mode=head split.val_tokens=500 budget.tokens=6000",
    "dedup": f"{WEB} dedup.mode=exact {EVERY_7TH} budget.train_tokens=7000",
    "dedup_shuffled": f"{WEB} dedup.mode=exact shuffle.mode=global split.mode=hash split.fraction=0.3 "
    "split.column=site split.seed=5",
    "concat": f"{WEB} pack.mode=concat pack.length=128 split.mode=head split.val_tokens=700",
    "rows": f"{WEB} pack.mode=concat pack.length=64 split.mode=rows split.fraction=0.1 output.format=parquet",
    "best_fit": f"{WEB} pack.mode=best_fit pack.length=256 output.format=parquet {EVERY_7TH} "
    "unigram_counts.enabled=true",
    "mixture": f"{MIXTURE} budget.train_tokens=10000 dedup.mode=exact split.mode=hash split.fraction=0.1",
    "mixture_head": f"{MIXTURE} budget.tokens=9000 split.mode=head split.val_tokens=800 shuffle.mode=global "
    "pack.mode=concat pack.length=100",
    "mixture_rows": f"{MIXTURE} budget.tokens=6000 split.mode=rows split.fraction=0.2 pack.mode=concat "
    "pack.length=50 mixture.more.max_passes=1",
    "large_rows": f"{LARGE} output.format=parquet pack.mode=best_fit pack.length=512",
    "large_shuffled": f"{LARGE} output.format=megatron shuffle.mode=global dedup.mode=exact",
    "recipe_demo": "recipe=demo source.path=stories.txt",
    "recipe_fineweb_edu": "recipe=fineweb_edu source.path=web.jsonl source.filter.min.int_score=null",
    "recipe_gemma": "recipe=gemma source.path=web.jsonl split.val_tokens=1000 unigram_counts.length=300",
    "recipe_ircoder": f"recipe=ircoder source.path=code.jsonl {GPT2} pack.length=32",
    "recipe_mask": "recipe=mask mask.size=512",
    "recipe_speedrun": "recipe=speedrun source.path=web.jsonl output.shard_tokens=4000",
    "recipe_tinystories": "recipe=tinystories source.path=stories.txt source.val_path=stories-val.txt "
    "tokenizer.name=null train_tokenizer.vocabulary_size=320 source.max_bytes=3000",
}
STORED = ["raw", "function", "skip", "best_fit", "mixture", "recipe_tinystories"]
"""The jobs whose whole outputs are kept in outputs/."""


def arguments(job, output):
    """The command, to be run in the folder that `copy_input` makes."""
    return ["prepare", *COMMON, *JOBS[job].split(), f"output.uri={output}"]


_LATER_FIELD = re.compile(rb',\n *"bytes_per_token": [\w.]+')


def copy_input(folder):
    shutil.copytree(HERE / "input", folder, ignore=shutil.ignore_patterns("__pycache__"))
    # More documents than a row group of the index or a window of best-fit packing holds.
    texts = (f"{number * 7919 % 135_001} " * (1 + number % 3) for number in range(140_000))
    (folder / "large.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    for path in folder.iterdir():
        os.utime(path, ns=(INPUT_TIME_NS, INPUT_TIME_NS))
    return folder


def hash_output(folder):
    """Hash every file but the two that hold times. `content` does not depend on the writer of parquet."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    del files["run.json"], files["report.html"]
    files["manifest.json"] = _LATER_FIELD.sub(b"", files["manifest.json"])
    content = "".join(name + sha256(_content(name, data)) for name, data in files.items())
    return {
        "content": sha256(content.encode()),
        "files": {name: sha256(data)[:16] for name, data in files.items()},
    }


def _content(name, data):
    """A parquet file names the version of its writer, and the manifest holds that file's hash."""
    if name.endswith(".parquet"):
        file = pq.ParquetFile(io.BytesIO(data))
        return repr([file.read_row_group(at).to_pydict() for at in range(file.num_row_groups)]).encode()
    if name == "manifest.json":
        manifest = json.loads(data)
        for file in manifest["files"]:
            if file["name"].endswith(".parquet"):
                del file["bytes"], file["sha256"]
        return json.dumps(manifest).encode()
    return data
