"""datatrove with two workers: tokenize, and with `merge` also shuffle across files.

python datatrove_script.py INPUT OUTPUT TOKENIZER_JSON [merge]
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger

if __name__ == "__main__":
    source, output, tokenizer, *merge = sys.argv[1:]
    encode = DocumentTokenizer(
        f"{output}/tokens",
        tokenizer_name_or_path=tokenizer,
        eos_token="<|endoftext|>",
        batch_size=500,
        shuffle_documents=bool(merge),
    )
    reader = ParquetReader(source, read_metadata=False)
    LocalPipelineExecutor([reader, encode], tasks=2, workers=2, logging_dir=f"{output}/log").run()
    if merge:
        merger = DocumentTokenizerMerger(f"{output}/tokens", f"{output}/merged", "train")
        LocalPipelineExecutor([merger], tasks=1, logging_dir=f"{output}/merge-log").run()
