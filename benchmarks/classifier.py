"""The classifier on one core: fastText against datatrove, and a transformers model against unsorted batches.

python -m benchmarks.classifier CORPUS --datatrove PYTHON
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.records import fault_columns
from prep.runner import LocalClient
from prep.transforms.classifier.scoring import Scorer, service_for
from prep.transforms.classifier.transform import Classifier

MODEL, LABEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE"
DOCUMENTS = 16
UNSORTED_ROWS = 16
OLDER_CPU = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "AVX2"}
"""These make torch take other kernels, as it does on another kind of CPU."""


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.process_time()
    result = work()
    return time.process_time() - began, result


def fasttext_against_datatrove(votes: pa.Table, web: Path, datatrove: Path | None) -> None:
    import fasttext

    with tempfile.TemporaryDirectory() as folder:
        pairs = zip(votes["label"].to_pylist(), votes["text"].to_pylist(), strict=True)
        lines = (f"__label__{('cc', 'hq')[int(label)]} {' '.join(text.split())}\n" for label, text in pairs)
        Path(folder, "train.txt").write_text("".join(lines))
        options = {"wordNgrams": 2, "bucket": 200_000, "epoch": 25, "lr": 0.5, "verbose": 0}
        fasttext.train_supervised(f"{folder}/train.txt", thread=10, **options).save_model(
            model := f"{folder}/m.bin"
        )
        texts = pq.read_table(web)["text"].cast(pa.large_string())
        records = pa.table([texts, *fault_columns({}, len(texts))], ["text", "reason", "detail"])
        transform = Classifier(model, "hq", 0.5).pin().load()
        seconds, ours = timed(lambda: transform(records)["score"].to_numpy())
        print(f"fastText, shardmill: {texts.nbytes / seconds / 1e6:.1f} MB/s", flush=True)
        if datatrove:
            script = Path(__file__).parent / "peers/datatrove_fasttext.py"
            seconds, theirs = json.loads(subprocess.check_output([datatrove, script, model, web]))
            speed, gap = texts.nbytes / seconds / 1e6, np.abs(ours - theirs).max()
            print(f"fastText, datatrove: {speed:.1f} MB/s; scores differ by up to {gap:.1e}", flush=True)


def by_shardmill(texts: list[str], dtype: Any = "float32") -> tuple[float, Any]:
    model = Classifier(MODEL, LABEL, device="cpu", dtype=dtype).pin().served_model
    scorer = Scorer(LocalClient(service_for({"classifier": model})))
    scorer.scores(model, ["This loads the model."])
    return timed(lambda: np.array(scorer.scores(model, texts)))


def unsorted_batches(texts: list[str]) -> tuple[float, Any]:
    """As FineWeb-Edu's script does it: in the input's order, each batch padded to its longest text."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.set_num_threads(1)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForSequenceClassification.from_pretrained(MODEL),
    )

    def score(batch: list[str]) -> Any:
        with torch.no_grad():
            inputs = tokenizer(batch, return_tensors="pt", padding="longest", truncation=True)
            return model(**inputs).logits.softmax(1)[:, 1].numpy()

    starts = range(0, len(texts), UNSORTED_ROWS)
    return timed(lambda: np.concatenate([score(texts[at : at + UNSORTED_ROWS]) for at in starts]))


def padding_on_a_gpu(texts: list[str]) -> None:
    """This needs no GPU: it counts the tokens of the batches that one would get."""
    from prep.transforms.classifier.network import shape_for

    model = Classifier(MODEL, LABEL).pin().served_model
    tokenize = model.load_tokenizer()
    seconds, lengths = timed(lambda: [tokenize(text).shape[1] for text in texts])
    shapes = Counter(shape_for(length, model, "gpu") for length in lengths)
    ours = sum(-(-count // shape.rows) * shape.rows * shape.width for shape, count in shapes.items())
    batches = (lengths[at : at + UNSORTED_ROWS] for at in range(0, len(lengths), UNSORTED_ROWS))
    unsorted = sum(len(batch) * max(batch) for batch in batches)
    print(f"A worker tokenizes {len(texts) / seconds:.0f} documents a second")
    print(
        f"A GPU's tokens for each real one: {ours / sum(lengths):.2f}; unsorted {unsorted / sum(lengths):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/ and crawl/text/quality_votes.parquet")
    parser.add_argument("--datatrove", type=Path, metavar="PYTHON", help="an interpreter that has datatrove")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    votes = pq.read_table(arguments.corpus / "crawl/text/quality_votes.parquet")
    fasttext_against_datatrove(votes, min((arguments.corpus / "web").glob("*.parquet")), arguments.datatrove)
    padding_on_a_gpu(votes["text"].to_pylist())
    texts = votes["text"].to_pylist()[:DOCUMENTS]
    runs = {"shardmill": by_shardmill(texts), "unsorted": unsorted_batches(texts)}
    runs["shardmill, bfloat16"] = by_shardmill(texts, "bfloat16")
    os.environ.update(OLDER_CPU)
    with multiprocessing.get_context("spawn").Pool(1) as process:
        runs["shardmill, other kernels"] = process.apply(by_shardmill, [texts[: DOCUMENTS // 4]])
    for name, (seconds, scores) in runs.items():
        gap = np.abs(scores - runs["shardmill"][1][: len(scores)]).max()
        print(f"{name}: {len(scores) / seconds:.2f} documents a second; scores differ by up to {gap:.1e}")


if __name__ == "__main__":
    main()
