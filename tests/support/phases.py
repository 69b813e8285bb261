"""Mixtures for the tests of training in phases, and what each phase must hold."""

from tests.support.jobs import Output, byte_tokenizer, prose, shardmill, write_jsonl

NAMES = ("web", "code", "books")


def write_sources(folder, count=60, words=8):
    """Return the texts of three sources. Each text begins with its source's name."""
    texts = {
        name: [f"{name} {text}" for text in prose(count, seed, words)] for seed, name in enumerate(NAMES)
    }
    for name in texts:
        write_jsonl(folder / f"{name}.jsonl", texts[name])
    return texts


def mixing(folder, out, weights, *settings, val_tokens=(), command="prepare"):
    """Run a mixture of the sources in `folder`. `weights` and `val_tokens` are in the order of `NAMES`."""
    keys = [f"mixture.{name}.path={folder / name}.jsonl" for name in NAMES[: len(weights)]]
    keys += [f"mixture.{name}.weight={weight}" for name, weight in zip(NAMES, weights, strict=False)]
    keys += [f"mixture.{name}.val_tokens={n}" for name, n in zip(NAMES, val_tokens, strict=False)]
    keys += ["split.mode=head"] if val_tokens else []
    defaults = ["execution.mode=inline", f"tokenizer.name={byte_tokenizer()}", f"output.uri={folder / out}"]
    return Output(folder / out, shardmill(command, *defaults, *keys, *settings))


def mixed(*arguments, **keywords):
    output = mixing(*arguments, **keywords)
    assert output.result.code == 0, output.result.err
    return output


def rows_of(output, split):
    """Return the source and the row of each document that has a token in the split, by the index."""
    return {(entry["source"], entry["row"]) for entry in output.index() if entry["split"] == split}
