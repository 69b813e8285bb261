"""datatrove's fastText filter on a parquet file. It prints its CPU seconds, and each document's score.

python datatrove_fasttext.py MODEL PARQUET
"""

import json
import sys
import time

import pyarrow.parquet as pq
from datatrove.data import Document
from datatrove.pipeline.filters import FastTextClassifierFilter
from fasttext import load_model

model, source = sys.argv[1:]
step = FastTextClassifierFilter(model, keep_labels=("hq", 0.5), newline_replacement=" ")
step._model = load_model(model)  # It would copy the file into its cache.
documents = [Document(text, str(at)) for at, text in enumerate(pq.read_table(source)["text"].to_pylist())]
began = time.process_time()
for _ in step.run(documents):
    pass
print(json.dumps([time.process_time() - began, [float(each.metadata["__label__hq"]) for each in documents]]))
