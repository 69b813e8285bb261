"""Small seeded Unigram and WordPiece models, with gaps in their alphabets and with many ties."""

from collections import Counter
from functools import cache

from tests.prep.tokenizer.kernel.texts import tricky_texts

LOWERCASE = {"type": "Lowercase"}
BERT_NORMALIZER = {
    "type": "BertNormalizer",
    "clean_text": True,
    "handle_chinese_chars": True,
    "strip_accents": None,
    "lowercase": True,
}


def splitting_metaspace(scheme):
    return {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": True}


def after_whitespace_split(step):
    return {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, step]}


UNIGRAM_SHAPES = {
    "t5": (
        None,
        after_whitespace_split({"type": "Metaspace", "replacement": "\u2581", "add_prefix_space": True}),
    ),
    "unigram without white space": (None, after_whitespace_split(splitting_metaspace("never"))),
    "unigram always": (LOWERCASE, splitting_metaspace("always")),
    "unigram first": (None, splitting_metaspace("first")),
    "unigram never": (None, splitting_metaspace("never")),
}
WORDPIECE_SHAPES = {
    "bert": (BERT_NORMALIZER, {"type": "BertPreTokenizer"}),
    "bert without a normalizer": (None, {"type": "BertPreTokenizer"}),
}


def unigram_model(chance):
    """Return the model and its ids. Sums of tenths tie or not by the order in which they are added."""
    tokens = ["\u2581", "<unk>", *_some_pieces(chance)]
    byte_fallback = chance.random() < 0.5
    if byte_fallback:
        tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    chance.shuffle(tokens)
    vocabulary = [[token, -chance.randrange(1, 6) * len(token) / 10] for token in tokens]
    model = {"type": "Unigram", "vocab": vocabulary, "unk_id": tokens.index("<unk>")}
    return model | {"byte_fallback": byte_fallback}, {token: id_ for id_, token in enumerate(tokens)}


def wordpiece_model(chance):
    continuation = chance.choice(["##", "##", "a", ""])
    tokens = ["[UNK]", *_some_pieces(chance), *(continuation + piece for piece in _some_pieces(chance))]
    ids = {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}
    model = {
        "type": "WordPiece",
        "vocab": ids,
        "unk_token": "[UNK]",
        "continuing_subword_prefix": continuation,
    }
    return model | {"max_input_chars_per_word": chance.choice([5, 100, 1000])}, ids


def _some_pieces(chance):
    return [piece for piece in _common_pieces() if chance.random() < 0.85]


@cache
def _common_pieces():
    text = "".join(tricky_texts("training", 300)).replace(" ", "\u2581")
    counts = Counter(text[at : at + size] for size in (1, 2, 3, 5, 9) for at in range(len(text)))
    pieces = {piece for piece, _ in counts.most_common(1200)} | set(text)
    return sorted(pieces - {"\u2581"})
