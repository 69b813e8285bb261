"""A peer's quality rules on a JSON list of texts. Prints JSON: the CPU seconds, and datatrove's verdicts.

python quality_script.py datatrove|dolma TEXTS
"""

import json
import sys
import time
from pathlib import Path

WARM_UP = "The first text loads the peer's word splitter. It is not timed."


def datatrove(texts):
    from datatrove.data import Document
    from datatrove.pipeline import filters

    chain = [
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    ]

    def verdict(text):
        document = Document(text, id="")
        for step in chain:
            if (result := step.filter(document)) is not True:
                return result[1], None
        return None, document.text

    verdict(WARM_UP)
    began = time.process_time()
    verdicts = list(map(verdict, texts))
    return {"seconds": time.process_time() - began, "verdicts": verdicts}


def dolma(texts):
    from dolma.core.data_types import Document
    from dolma.taggers.c4 import FasterC4Tagger
    from dolma.taggers.gopher import GopherTagger

    taggers, began = [GopherTagger(), FasterC4Tagger()], time.process_time()
    for text in texts:
        for tagger in taggers:
            tagger.predict(Document(source="", version="", id="", text=text))
    return {"seconds": time.process_time() - began}


if __name__ == "__main__":
    peer = {"datatrove": datatrove, "dolma": dolma}[sys.argv[1]]
    print(json.dumps(peer(json.loads(Path(sys.argv[2]).read_bytes()))))
