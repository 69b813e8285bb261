"""Phases of a mixture with `val_tokens` and `after`, against a serial version."""

from fractions import Fraction
from itertools import accumulate

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prep.shape.conftest import small_tasks  # noqa: F401
from tests.support import serial
from tests.support.jobs import write_jsonl
from tests.support.phases import NAMES, mixed
from tests.system.shape.test_streams import LOOSE, overrides, traced

TEXTS = st.lists(
    st.text("ab", min_size=1, max_size=3) | st.text("abc ", max_size=24).map("a{}b".format), max_size=25
)
SHAPES = st.fixed_dictionaries(
    {
        "shuffle.mode": st.sampled_from(["none", "global"]),
        "dedup.mode": st.sampled_from(["none", "exact", "minhash"]),
        "source.block_bytes": st.sampled_from([150, 9999]),
    }
).map(lambda shape: shape | (LOOSE if shape["dedup.mode"] == "minhash" else {}))
PHASES = st.lists(
    st.tuples(st.sampled_from([(1, 1), (4, 1), (1, 3), (0, 1), (1, 0)]), st.integers(20, 120)),
    min_size=2,
    max_size=3,
)


def keys_of(text, shape):
    return {text, *(enumerate(serial.bands(text, 2, 3, 1)) if shape["dedup.mode"] == "minhash" else ())}


def uses_of(text, place, earlier, shape):
    """Return the splits in which earlier phases hold the text. Each is a list of (split, place, tokens)."""
    uses = set()
    for held in earlier:
        whole = [bytes(tokens[:-1]).decode() for *_, tokens in held if tokens[-1] == serial.END]
        for split, its_place, tokens in held:
            stored, is_cut = (
                bytes(each for each in tokens if each != serial.END).decode(),
                tokens[-1] != serial.END,
            )
            is_distinctive = len(stored) >= 16 and not any(each.startswith(stored) for each in whole)
            is_piece = is_cut and text.startswith(stored) and (is_distinctive or place == its_place)
            if is_piece or keys_of(text, shape) & (keys_of(stored, shape) - ({stored} if is_cut else set())):
                uses.add(split)
    return uses


def serial_phase(sources, shape, val_tokens, weights, budget, earlier):
    streams, held, seen = {}, [], set()

    def reason_to_drop(text, place, split):
        if uses_of(text, place, earlier, shape) - ({"val"} if split == "val" else set()):
            return "used_before"
        return "copy" if shape["dedup.mode"] != "none" and keys_of(text, shape) & seen else None

    def take(text, place, split, reason, room):
        seen.update(() if reason == "used_before" else keys_of(text, shape))
        held.extend([] if reason else [(split, place, [*text.encode(), serial.END][:room])])
        return 0 if reason else len(held[-1][2])

    for (name, texts), most in zip(sources.items(), val_tokens, strict=True):
        rows = range(len(texts))
        if shape["shuffle.mode"] == "global":
            rows = sorted(rows, key=lambda row: serial.rank(row, "global", 42, name))
        streams[name], room = [(texts[row], (name, row)) for row in rows], most
        while room:
            reason = reason_to_drop(*streams[name][0], "val")
            if len(streams[name][0][0]) >= room and (not reason or (reason == "used_before" and room < most)):
                break
            room -= take(*streams[name].pop(0), "val", reason, room)
    ends = [round(budget * Fraction(end, sum(weights))) for end in accumulate(weights, initial=0)]
    for stream, room in zip(streams.values(), np.diff(ends).tolist(), strict=True):
        while room:
            reason = reason_to_drop(*stream[0], "train")
            room -= take(*stream.pop(0), "train", reason, room)
    return held


@settings(max_examples=12)
@given(st.tuples(TEXTS, TEXTS), SHAPES, st.tuples(st.integers(0, 60), st.integers(0, 60)), PHASES)
def test_phases(tmp_path_factory, texts, shape, val_tokens, phases):
    folder, sources = tmp_path_factory.mktemp("job"), {}
    for at, name in enumerate(NAMES[:2]):
        # Enough documents that nothing can drop. The files differ in size, which tells their rows apart.
        sources[name] = texts[at] + [
            f"{name}{'xyz'[at] * 9}{chr(100 + n % 20)}{chr(100 + n // 20)}" for n in range(40)
        ]
        path = write_jsonl(folder / f"{name}.jsonl", sources[name])
        path.write_text(path.read_text().replace("}", " " * (path.stat().st_size % 2 != at) + "}", 1))
    earlier, first_val = [], None
    for number, (weights, budget) in enumerate(phases):
        after = f"after=[{','.join(str(folder / str(each)) for each in range(number))}]"
        keys = [*overrides(shape), after, f"budget.train_tokens={budget}"]
        output = mixed(folder, str(number), weights, *keys, val_tokens=val_tokens)
        expected = serial_phase(sources, shape, val_tokens, weights, budget, earlier)
        got = [
            (split, (name, row), tokens)
            for split in ("val", "train")
            for name, row, tokens in traced(output, split)
        ]
        assert sorted(got) == sorted(expected)
        first_val = first_val or [output.tokens("val")]
        if shape["dedup.mode"] == "exact":  # Otherwise train may hold a copy, or a piece that is a near copy.
            assert [output.tokens("val")] == first_val
        earlier.append(expected)
