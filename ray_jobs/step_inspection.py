"""`shardmill inspect --step`: the documents that `Windows` gives to all ranks in one training step."""

from argparse import Namespace
from dataclasses import asdict

import orjson

from prep import storage
from prep.errors import UserError
from prep.loader.steps import DocumentInStep, Steps
from prep.loader.stream import WindowStream
from prep.numerals import plural
from prep.output.manifest import Json
from ray_jobs.terminal.text import say, say_grid


def inspect_step(flags: Namespace) -> Json:
    """`flags` are the command's, which are named after the arguments of `Windows`."""
    if flags.length is None or flags.batch_size is None or flags.world_size is None:
        raise UserError("--step needs --length, --batch-size and --world-size, as the trainer has them.")
    epochs = flags.epochs or [1]
    stream = WindowStream(
        [flags.uri, *(flags.then or [])],
        flags.split or "train",
        flags.source,
        flags.length,
        None if flags.in_order else flags.seed or 0,
        epochs[0] if len(epochs) == 1 else epochs,
    )
    state = _read_state(flags.state) if flags.state else None
    documents = list(Steps(stream, flags.batch_size, flags.world_size, state=state).documents(flags.step))
    _show(flags.step, documents, has_several_outputs=bool(flags.then))
    return {
        "step": flags.step,
        "documents": [
            each._asdict() | {"output": storage.shown(each.output), "location": asdict(each.location)}
            for each in documents
        ],
    }


def _read_state(path: str) -> Json:
    try:
        state: Json = orjson.loads(storage.read_if_present(storage.absolute(path)) or b"")
    except orjson.JSONDecodeError:
        raise UserError(
            f"--state {path} is not a JSON file. Write one with json.dump(windows.state_dict(steps), file)."
        ) from None
    return state


def _show(step: int, documents: list[DocumentInStep], has_several_outputs: bool) -> None:
    windows = {(each.rank, each.window) for each in documents}
    ranks = plural(len({rank for rank, _ in windows}), "rank")
    say(f"Step {step:,} has {plural(len(windows), 'window')} on {ranks}.")
    words: dict[str, list[str | None]] = {
        "output": [storage.shown(each.output) if has_several_outputs else None for each in documents],
        "source": [each.location.source for each in documents],
        "file": [each.location.file for each in documents],
        "id": [each.location.id for each in documents],
    }
    shown = {name: [word or "" for word in column] for name, column in words.items() if any(column)}
    numbers = [(each.location.row, each.rank, each.window, each.tokens, each.at) for each in documents]
    rows = [
        [*(column[at] for column in shown.values()), *(f"{number:,}" for number in row)]
        for at, row in enumerate(numbers)
    ]
    say_grid([*shown, "row", "rank", "window", "tokens", "--at"], rows, words=len(shown))
