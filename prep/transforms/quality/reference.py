"""Asks spaCy for a language's rules, and for its own split of some texts.

spaCy runs in a child process, which is this file. Importing it takes a second and 90 MB, and three times
that where it finds torch. A child can hide torch from it, and gives the memory back.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any


def ask_spacy(language: str, texts: Sequence[str], *, with_rules: bool = False) -> dict[str, Any]:
    """Return `splits`, the words and the number of sentences of each text, and the `rules` if wanted.

    The answer is empty if spaCy does not split this language by rules.
    """
    from prep.errors import JobError  # The child does not import `prep`.

    question = json.dumps([language, list(texts), with_rules]).encode()
    done = subprocess.run([sys.executable, "-P", __file__], input=question, capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise JobError(
            f"spaCy failed with {cause or f'exit status {done.returncode}'}. The quality filters need it: "
            "check that `python -c 'import spacy'` works on every node."
        )
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return answer


def _answer(language: str, texts: list[str], with_rules: bool) -> dict[str, Any]:
    import spacy

    try:
        pipeline = spacy.blank(language)
    except ImportError:  # There is no such language, or it needs a segmenter from another library.
        return {}
    if type(pipeline.tokenizer) is not spacy.tokenizer.Tokenizer:
        return {}
    sentencizer = pipeline.add_pipe("sentencizer")
    answer: dict[str, Any] = {"splits": []}
    for text in texts:
        with pipeline.memory_zone():
            document = pipeline(text)
            words = [token.text for token in document if not token.text.isspace()]
            answer["splits"].append([words, sum(1 for _ in document.sents)])
    if with_rules:
        answer["rules"] = _rules(pipeline.tokenizer) | {"sentence_ends": sorted(sentencizer.punct_chars)}
    return answer


def _rules(tokenizer: Any) -> dict[str, Any]:
    from spacy.attrs import ORTH

    names = "prefix_search", "suffix_search", "infix_finditer", "token_match", "url_match"
    methods = {name: getattr(tokenizer, name) for name in names}
    plain = type(tokenizer)(tokenizer.vocab, **methods)  # It has no special cases.
    cases = tokenizer.rules
    return {
        "patterns": {
            name: [method.__self__.pattern, method.__self__.flags] if method else None
            for name, method in methods.items()
        },
        "special_cases": {text: [token[ORTH] for token in tokens] for text, tokens in cases.items()},
        "phrases": [
            [token.text for token in plain(text)]
            for text in cases
            if plain.find_prefix(text) or plain.find_infix(text) or plain.find_suffix(text) or " " in text
        ],
    }


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["torch", "tensorflow", "cupy"]))  # type: ignore[arg-type]
    print(json.dumps(_answer(*json.load(sys.stdin))))
