"""Train one BPE, and print its CPU seconds, its peak memory and its tokens in order, as JSON.

    python bpe_trainers.py TRAINER FOLDER VOCABULARY_SIZE

FOLDER holds JSON Lines. The clock starts once the library is loaded, and a peer has the text in the form that
it takes. shardmill's time includes reading the files and writing its output.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SEPARATOR = "<|endoftext|>"
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
OTHERS = [byte for byte in range(256) if byte not in PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(OTHERS)}


def texts_in(folder):
    for file in sorted(folder.iterdir()):
        with file.open(encoding="utf-8") as lines:
            yield from (json.loads(line)["text"] for line in lines)


def as_bytes(token):
    return bytes(map(BYTE_OF.get, token) if isinstance(token, str) else token)


def shardmill(folder, size, scratch):
    import shardmill

    def train(source, size):
        output = shardmill.prepare(
            "tokenizer",
            source={"path": str(source)},
            train_tokenizer={"vocabulary_size": size, "special_tokens": []},
            tokenizer={"frame": "none"},
            output={"uri": str(scratch / str(size))},
            execution={"mode": "inline", "workers": 1},
        )
        return json.loads(Path(output, "tokenizer.json").read_bytes())["model"]["merges"]

    (scratch / "small.jsonl").write_text('{"text": "Load the modules and the compiled code."}\n')
    train(scratch / "small.jsonl", 258)
    return lambda: train(folder, size)


def tokenizers(folder, size, scratch):
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer, texts = Tokenizer(models.BPE()), list(texts_in(folder))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)

    def train():
        tokenizer.train_from_iterator(texts, trainer)
        return json.loads(tokenizer.to_str())["model"]["merges"]

    return train


def gigatoken(folder, size, scratch):
    from gigatoken import train_bpe

    data = SEPARATOR.encode().join(text.encode() for text in texts_in(folder))
    return lambda: train_bpe(data, size, [], separator=SEPARATOR.encode())[1]


def rustbpe(folder, size, scratch):
    from rustbpe import Tokenizer

    tokenizer, texts = Tokenizer(), list(texts_in(folder))

    def train():
        tokenizer.train_from_iterator(iter(texts), size, pattern=GPT2_PATTERN)
        ranked = sorted(tokenizer.get_mergeable_ranks(), key=lambda each: each[1])
        return [[token] for token, _ in ranked[256:]]  # It does not give the two halves.

    return train


def gigabpe(folder, size, scratch):
    from gigabpe import train_bpe

    with (file := scratch / "lines.txt").open("w", encoding="utf-8") as lines:  # It takes only lines of text.
        lines.writelines(f"{text}\n" for text in texts_in(folder))
    return lambda: train_bpe([str(file)], size, pretokenizer="bytelevel", threads=1)[1]


def main():
    name, folder, size = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        train = globals()[name](Path(folder), int(size), Path(scratch))
        started = time.process_time()
        merges = train()
        seconds = time.process_time() - started
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    merges = [[as_bytes(half).hex() for half in merge] for merge in merges]
    print(json.dumps({"seconds": seconds, "peak_mb": peak_kb / 1000, "merges": merges}))


if __name__ == "__main__":
    main()
