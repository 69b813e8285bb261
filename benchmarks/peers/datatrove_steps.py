"""Times one of datatrove's steps on a parquet file, with no download. Prints the result as JSON.

python datatrove_steps.py STEP FILE [ARGUMENT ...]
"""

import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
from datatrove.data import Document


def language(model):
    import fasttext
    from datatrove.pipeline.filters import LanguageFilter

    step = LanguageFilter(languages=["en"])
    step.model._model = fasttext.load_model(model)
    return step.filter, {}


def pii():
    from datatrove.pipeline.formatters import PIIFormatter

    step = PIIFormatter()
    return lambda document: step.format(document.text) is not None, {}


def decontaminate(*files):
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter, NGramsDecontIndexer

    NGramsDecontIndexer._requires_dependencies = []
    config, folder = NGramsDecontConfig(find_query_ngrams=True), tempfile.gettempdir()
    indexer, step = NGramsDecontIndexer(folder, config=config), NGramsDecontFilter(folder, config)
    step._index_hashes = {}
    for file in files:
        for item in map(json.loads, gzip.decompress(Path(file).read_bytes()).splitlines()):
            answer, question = (
                item.get("answer") or item["canonical_solution"],
                item.get("question") or item["prompt"],
            )
            step._index_hashes |= dict.fromkeys(indexer.compute_hashes(answer, question), file)
    return step.filter, {}


def url(total, more_file):
    """Use its own list, and write made-up domains to `more_file` until the two have `total`."""
    from datatrove.pipeline.filters import URLFilter
    from datatrove.utils._import_utils import ASSETS_PATH
    from tldextract import TLDExtract

    before, began = resident_mb(), time.process_time()
    step = URLFilter()
    step.tldextractor = TLDExtract(suffix_list_urls=(), cache_dir=None)
    step.download_data()  # It unpacks a file that comes with it.
    more = [f"made-up-{number}.com" for number in range(int(total) - len(step.block_listed_domains))]
    step.block_listed_domains.update(more)
    facts = {"loading": round(time.process_time() - began, 1), "mb": round(resident_mb() - before)}
    Path(more_file).write_text("\n".join(more))
    return step.filter, facts | {"list": str(next(Path(ASSETS_PATH).glob("*.tar.gz")))}


def resident_mb():
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6


def main():
    name, file, *arguments = sys.argv[1:]
    keeps, facts = {step.__name__: step for step in (language, pii, decontaminate, url)}[name](*arguments)
    documents = [Document(row["text"], "", metadata=row) for row in pq.read_table(file).to_pylist()]
    keeps(documents[0])
    began = time.process_time()
    verdicts = [keeps(document) for document in documents]
    seconds = time.process_time() - began
    dropped = sum(isinstance(verdict, tuple) or not verdict for verdict in verdicts)
    print(json.dumps({"seconds": seconds, "dropped": dropped} | facts))


if __name__ == "__main__":
    main()
