"""The transforms url, language, pii and decontaminate beside datatrove's, in CPU time on one core.

python -m benchmarks.curation_steps CORPUS DATATROVE_PYTHON LID_176
"""

import argparse
import json
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import PEERS, keep_to_this_machine, measure, shardmill
from tests.support.curation import pinned, table_of
from tests.support.jobs import write_parquet
from tests.support.material import GPT2

PEER_BYTES = 3_000_000
"""datatrove gets every so-many-th document, up to this much text."""
DOMAINS = 5_000_000
BATCH = 500


def run(entry: object, texts: list[str], **columns: list[str]) -> tuple[float, int]:
    """Return the seconds of one pass, after a first batch has loaded the code, and how many are dropped."""
    apply, table = entry.load(), table_of(texts, **columns)
    apply(table.slice(0, 1))
    began = time.process_time()
    kept = sum(apply(table.slice(at, BATCH))["reason"].null_count for at in range(0, len(table), BATCH))
    return time.process_time() - began, len(table) - kept


def megabytes(texts: list[str]) -> float:
    return pa.array(texts, pa.large_string()).buffers()[2].size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with web/*.parquet and crawl/benchmarks/")
    parser.add_argument("datatrove", help="the Python of an environment with datatrove")
    parser.add_argument("model", help="fastText's lid.176.ftz or lid.176.bin")
    options = parser.parse_args()
    keep_to_this_machine()

    def peer(*arguments: object) -> dict[str, object]:
        command = [options.datatrove, PEERS / "datatrove_steps.py", *arguments]
        done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
        return json.loads(done.stdout)

    web = pq.read_table(options.corpus / "web", columns=["text", "url"]).drop_null()
    texts = list(dict.fromkeys(web["text"].to_pylist()))
    sample = texts[:: round(megabytes(texts) * 1e6 / PEER_BYTES)]
    against = list(map(str, sorted((options.corpus / "crawl/benchmarks").glob("*.jsonl.gz"))))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sample_file = write_parquet(folder / "sample.parquet", sample)
        for title, entry, theirs in [
            ("language", pinned("language", keep="en"), ("language", options.model)),
            ("language, fastText", pinned("language", keep="en", model=options.model), None),
            ("pii", pinned("pii"), ("pii",)),
            ("decontaminate", pinned("decontaminate", against=against), ("decontaminate", *against)),
        ]:
            seconds, dropped = run(entry, sample)
            print(f"{title}: {megabytes(sample) / seconds:.1f} MB/s, {dropped} of {len(sample)} dropped")
            if theirs:
                result = peer(theirs[0], sample_file, *theirs[1:])
                speed, ratio = megabytes(sample) / result["seconds"], result["seconds"] / seconds
                print(f"  datatrove: {speed:.2f} MB/s, {result['dropped']} dropped; ratio {ratio:.0f}")
                seconds, dropped = run(entry, texts)
                print(f"  on all: {megabytes(texts) / seconds:.1f} MB/s, {dropped} dropped")

        urls = web["url"].to_pylist()
        url_file = write_parquet(folder / "urls.parquet", {"text": urls, "url": urls})
        result = peer("url", url_file, DOMAINS, more := folder / "more.txt")
        with tarfile.open(result.pop("list")) as archive:
            archive.extractall(folder / "ut1", filter="data")
        began, lists = time.process_time(), [str(folder / "ut1"), str(more)]
        entry = pinned("url", domains=lists)
        loading, (seconds, dropped) = time.process_time() - began, run(entry, urls, url=urls)
        print(f"url: loads in {loading:.1f} s; {len(urls) / seconds:,.0f} a second, {dropped} dropped")
        print(f"  datatrove: {result}; {len(urls) / result['seconds']:,.0f} a second")
        job = f"source.path={url_file}", f"tokenizer.name={GPT2}", "execution.mode=ray"
        for domains in ("example.com", ",".join(lists)):
            command = shardmill(*job, f"source.transforms.url.domains=[{domains}]")
            print(f"  a job with {domains}: {measure(command(folder / f'out{len(domains)}'))}")


if __name__ == "__main__":
    main()
