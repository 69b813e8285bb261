"""The oracle for a trained BPE: `tokenizers`' own trainer, with the pre-tokenizer that a file states."""

import json

from tokenizers import Tokenizer, pre_tokenizers, trainers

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
