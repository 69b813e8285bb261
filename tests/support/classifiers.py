"""Small classifiers that the tests make, and a transform that shows their scores."""

import string

from prep.transforms import Drop
from tests.support import gate

SHOW = "source.transforms.show.kind=tests.support.classifiers:show_score"
DROP_SHORT = "source.transforms.first.kind=tests.support.classifiers:drop_short"
HOLD = "source.transforms.hold.kind=tests.support.classifiers:hold_at_gate"
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = [*string.ascii_lowercase, *string.digits, "."]
VOCABULARY = [*SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS)]
MAX_TOKENS = 200


def drop_short(record):
    return None if len(record["text"]) > 100 else Drop("short")


def hold_at_gate(record):
    return gate.pass_through(record["text"])


def show_score(record):
    """Puts the score before the text, so that every bit of it reaches the output."""
    return f"{record['score']!r} {record['text']}"


def scores_in(output):
    """By text, from an output that was made with `SHOW`."""
    return {text: float(score) for score, _, text in (each.partition(" ") for each in output.documents())}


def options(model, name="classifier", **others):
    given = {"kind": "classifier", "model": model, **others}
    return [f"source.transforms.{name}.{key}={value}" for key, value in given.items()]


def save_tiny_model(folder, kind="BertForSequenceClassification", seed=0, **config):
    """Random weights, large enough for the scores to spread."""
    import torch
    import transformers

    model_class = getattr(transformers, kind)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    usual = {
        "max_position_embeddings": MAX_TOKENS,
        "num_labels": 1,
        "pad_token_id": 0,
        "initializer_range": 0.3,
    }
    if "id2label" in config:
        del usual["num_labels"]
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(vocab_size=len(VOCABULARY), **sizes | usual | config))
    model.save_pretrained(folder)
    transformers.BertTokenizer({token: at for at, token in enumerate(VOCABULARY)}).save_pretrained(folder)
    return folder


def reference_logits(name, texts, max_length=MAX_TOKENS):
    """As FineWeb-Edu's model card calls `transformers`, one text at a time."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForSequenceClassification.from_pretrained(name),
    )
    with torch.no_grad():
        inputs = (
            tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt") for text in texts
        )
        return torch.cat([model(**each).logits for each in inputs])
