"""FineWeb's pipeline in datatrove, from WARC to tokens, in one process.

python datatrove_crawl.py INPUT OUTPUT TOKENIZER_JSON LANGUAGE_MODEL
"""

import sys

import fasttext
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import WarcReader
from datatrove.pipeline.tokens import DocumentTokenizer


class LocalLanguageFilter(filters.LanguageFilter):
    """It loads its model from a file, and not from the web."""

    def __init__(self, path):
        super().__init__(languages=["en"])
        self.path = path

    def run(self, *arguments, **options):
        self.model._model = fasttext.load_model(self.path)
        return super().run(*arguments, **options)


if __name__ == "__main__":
    source, output, tokenizer, model = sys.argv[1:]
    steps = [
        WarcReader(source),
        Trafilatura(favour_precision=True, timeout=60),  # With its 1 s, a busy machine would skip pages.
        LocalLanguageFilter(model),
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
        PIIFormatter(),
        DocumentTokenizer(
            f"{output}/tokens",
            tokenizer_name_or_path=tokenizer,
            eos_token="<|endoftext|>",
            shuffle_documents=False,
        ),
    ]
    LocalPipelineExecutor(steps, tasks=1, logging_dir=f"{output}/log").run()
