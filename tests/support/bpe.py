"""Training a BPE: as a job, from texts, and with the oracle, which is the trainer of `tokenizers`."""

import json

import pyarrow as pa
from tokenizers import Tokenizer, pre_tokenizers, trainers

from prep.recipe import TokenizerSettings, TrainTokenizer
from prep.tokenizer.bpe.counting import WordCounter
from prep.tokenizer.bpe.vocabulary import merges_of, with_merges
from prep.tokenizer.bpe.words import WordSplitter
from tests.support.jobs import Output, shardmill

END = "<|endoftext|>"


def training_arguments(output, *overrides):
    """Inline and with 300 ids, unless the overrides say otherwise."""
    defaults = ["recipe=tokenizer", "execution.mode=inline", "train_tokenizer.vocabulary_size=300"]
    return ["prepare", f"output.uri={output}", *defaults, *overrides]


def train(output, *overrides):
    result = shardmill(*training_arguments(output, *overrides))
    assert result.code == 0, result.err
    return Output(output, result)


def refused(output, *overrides):
    result = shardmill(*training_arguments(output, *overrides))
    assert result.code == 2, result
    assert not (output / "tokenizer.json").exists()
    return result.err


def model_in(output):
    return model_of((output.folder / "tokenizer.json").read_bytes())


def counted(texts, split="gpt2"):
    counter = WordCounter()
    for text, bounds in WordSplitter(split)(pa.array(texts, pa.large_string())):
        counter.add(text, bounds)
    return counter.counts()


def by_shardmill(texts, size, **options):
    """Return the tokenizer, and its model without the ids that the text has left unused."""
    training = TrainTokenizer(size, kind="bpe", **options)
    merges = merges_of(counted(texts, training.split), training)
    tokenizer = with_merges(merges, training, TokenizerSettings(None))
    ids, named = model_of(tokenizer.definition.data)
    return tokenizer, ({name: id_ for name, id_ in ids.items() if " " not in name}, named)


def model_of(tokenizer_json):
    model = json.loads(tokenizer_json)["model"]
    return model["vocab"], model["merges"]


def by_tokenizers(texts, size, pre_tokenizer=None, special=(END,), **options):
    """Return the vocabulary and the merges. The split is GPT-2's, unless one is given as JSON."""
    empty = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "pre_tokenizer": pre_tokenizer}
    tokenizer = Tokenizer.from_str(json.dumps(empty))
    if not pre_tokenizer:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(special),
        initial_alphabet=alphabet,
        show_progress=False,
        **options,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return model_of(tokenizer.to_str())
