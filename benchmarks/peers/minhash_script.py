"""A peer's MinHash with 14 bands of 8 over word 5-grams, on one core. It prints each stage's CPU seconds.

python minhash_script.py datatrove|gaoya|rensa INPUT.jsonl OUTPUT
"""

import json
import sys
import time
from pathlib import Path


def timed(function) -> float:
    started = time.process_time()
    function()
    return time.process_time() - started


def datatrove(source: Path, texts: list[str], output: str) -> list[float]:
    """Sign, match the bands, cluster, and filter. The last stage writes its documents uncompressed."""
    from datatrove.data import Document
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    sign = minhash.MinhashDedupSignature(f"{output}/signatures")
    sign.word_tokenizer.word_tokenize("This loads spaCy.")
    documents = [Document(text, str(number)) for number, text in enumerate(texts)]
    match = minhash.MinhashDedupBuckets(f"{output}/signatures", f"{output}/pairs")
    cluster = minhash.MinhashDedupCluster(f"{output}/pairs", f"{output}/removed")
    read, keep = JsonlReader(str(source.parent)), minhash.MinhashDedupFilter(f"{output}/removed")
    write = JsonlWriter(f"{output}/kept", compression=None)
    return [
        timed(lambda: sign.run(documents)),
        timed(lambda: [match.run(rank=band, world_size=14) for band in range(14)]),
        timed(cluster.run),
        timed(lambda: sum(1 for _ in write.run(keep.run(read.run())))),
    ]


def gaoya(source: Path, texts: list[str], output: str) -> list[float]:
    """It gives no signature, so this puts each text into its index."""
    from gaoya.minhash import MinHashStringIndex

    def sign() -> None:
        index = MinHashStringIndex(32, 0.75, 14, 8, analyzer="word", lowercase=True, ngram_range=(5, 5))
        for number, text in enumerate(texts):
            index.insert_document(number, text)

    return [min(timed(sign) for _ in range(3))]


def rensa(source: Path, texts: list[str], output: str) -> list[float]:
    """It takes n-grams, so Python makes them in the cheapest way: lower case, split at white space."""
    from rensa import RMinHash

    def sign() -> None:
        for text in texts:
            words = text.lower().split()
            signature = RMinHash(112, 1)
            signature.update(list(map(" ".join, zip(*(words[at:] for at in range(5)), strict=False))))
            signature.digest()

    return [min(timed(sign) for _ in range(3))]


if __name__ == "__main__":
    peer, source, output = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    texts = [json.loads(line)["text"] for line in source.read_bytes().splitlines()]
    print(json.dumps({"datatrove": datatrove, "gaoya": gaoya, "rensa": rensa}[peer](source, texts, output)))
