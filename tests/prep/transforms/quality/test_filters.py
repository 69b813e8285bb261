"""The four quality filters against their plain versions, and as a user meets them."""

import math
import random

import pytest

from tests.support import quality as plain
from tests.support.jobs import prepare, refusal, write_jsonl
from tests.support.quality import CHAIN, as_records, entry, hard_texts, loaded, verdicts

pytestmark = pytest.mark.slow

TEXTS = hard_texts(200, 2)
GOOD = "\n".join(f"The mill{n} and wheel{n} turn{n} with water{n} from river{n} today{n}." for n in range(9))

OVER, UNDER = "over", "under"
RULES = {
    "gopher_repetition": {reason: (reason, OVER) for reason, _ in plain.gopher_repetition("")},
    "gopher_quality": {
        "gopher_short_doc": ("min_doc_words", UNDER),
        "gopher_long_doc": ("max_doc_words", OVER),
        "gopher_below_avg_threshold": ("min_avg_word_length", UNDER),
        "gopher_above_avg_threshold": ("max_avg_word_length", OVER),
        "gopher_too_many_hashes": ("max_symbol_word_ratio", OVER),
        "gopher_too_many_ellipsis": ("max_symbol_word_ratio", OVER),
        "gopher_too_many_bullets": ("max_bullet_lines_ratio", OVER),
        "gopher_too_many_end_ellipsis": ("max_ellipsis_lines_ratio", OVER),
        "gopher_below_alpha_threshold": ("max_non_alpha_words_ratio", UNDER),
        "gopher_enough_stop_words": ("min_stop_words", UNDER),
    },
    "fineweb_quality": {
        "line_punct_ratio": ("line_punct_thr", UNDER),
        "short_line_ratio": ("short_line_thr", OVER),
        "char_dup_ratio": ("char_duplicates_ratio", OVER),
        "list_ratio": ("new_line_ratio", OVER),
    },
}


def plain_verdict(kind, text, values, options):
    """Return the reason and the end of the detail."""
    if not {"gopher_repetition": text, "fineweb_quality": text.strip()}.get(kind, True):
        return "empty", "0, under 1"
    for reason, (option, side) in RULES[kind].items():
        value, limit = values[reason], options[option]
        if limit is not None and (value > limit if side == OVER else value < limit):
            return reason, f"{value:.6g}, {side} {limit:.6g}"
    return None, None


@pytest.mark.parametrize("kind", RULES)
def test_each_rule_alone_and_all_together_measure_what_the_plain_version_does(kind):
    measured = [dict(getattr(plain, kind)(text)) for text in TEXTS]
    off = {option: None for option, _ in RULES[kind].values()}
    settings = [off, {option: getattr(entry(kind).pinned, option) for option in off}]
    for reason, (option, _) in RULES[kind].items():
        values = sorted({each[reason] for each in measured if each[reason] and not math.isnan(each[reason])})
        # A limit that some text meets exactly shows that the comparison is strict.
        settings += [off | {option: limit} for limit in (values[0], values[len(values) // 2])]
    reasons = set()
    for options in settings:
        rows = entry(kind, **options).load()(as_records(TEXTS)).to_pylist()
        for text, values, row in zip(TEXTS, measured, rows, strict=True):
            ours = row["reason"], row["detail"] and row["detail"].rpartition(": ")[2]
            assert ours == plain_verdict(kind, text, values, options), (text, options)
            assert row["text"] == text
            reasons.add(row["reason"])
    assert reasons - {None} == set(entry(kind).reasons)


def test_c4_keeps_the_lines_that_the_plain_version_keeps():
    chance, reasons = random.Random(0), set()
    switches = ["remove_citations", "filter_no_terminal_punct", "filter_lorem_ipsum", "filter_javascript"]
    switches += ["filter_curly_bracket", "filter_policy"]
    settings = [{}] + [
        {name: chance.random() < 0.6 for name in switches}
        | {"max_word_length": chance.choice([6, 20, 1000])}
        | {"min_words_per_line": chance.randrange(4), "min_num_sentences": chance.randrange(6)}
        for _ in range(12)
    ]
    for options in settings:
        for text, ours in zip(TEXTS, verdicts(TEXTS, "c4_quality", **options), strict=True):
            assert ours == plain.c4_quality(text, **options), (text, options)
            reasons.add(ours[0])
    assert reasons - {None} == set(entry("c4_quality").reasons)


def test_n_grams_without_spaces_repeat_across_word_boundaries():
    text = "millstone s wheel hubwater race mill stones wheelhub wat errace"
    off = dict.fromkeys(RULES["gopher_repetition"])
    assert verdicts([text], "gopher_repetition", **off | {"duplicated_5_n_grams": 0.4})[0][0]


@pytest.mark.parametrize(
    ("kind", "options", "text", "before", "after"),
    [
        (
            "gopher_quality",
            {"max_doc_words": 0, "min_doc_words": 0},
            "the mill and wheel",
            "gopher_short_doc",
            None,
        ),
        ("gopher_quality", {"stop_words": ["der", "mill1"]}, GOOD, None, "gopher_enough_stop_words"),
        (
            "gopher_quality",
            {"stop_words": ["mill2", "mill1"]},
            GOOD.replace("and", "or"),
            "gopher_enough_stop_words",
            None,
        ),
        ("gopher_repetition", {"dup_line_frac": 0}, GOOD + "\na" * 9, "dup_line_frac", None),
        (
            "c4_quality",
            {"min_num_sentences": None, "min_words_per_line": None},
            "a",
            "too_few_sentences",
            None,
        ),
        ("c4_quality", {"max_word_length": None}, "It turns. " * 5 + "c" * 1001, "too_few_sentences", None),
        ("fineweb_quality", {"stop_chars": ["»"]}, GOOD.replace(".", "»"), "line_punct_ratio", None),
        (
            "fineweb_quality",
            {"line_punct_exclude_zero": True},
            GOOD.replace(".", ""),
            "line_punct_ratio",
            None,
        ),
        ("fineweb_quality", {"short_line_length": 80}, GOOD, None, "short_line_ratio"),
    ],
)
def test_an_option_changes_the_verdict(kind, options, text, before, after):
    assert [verdicts([text], kind, **each)[0][0] for each in ({}, options)] == [before, after]


def test_a_verdict_does_not_depend_on_the_batch():
    chain, whole = loaded(*CHAIN), as_records([*TEXTS[:40], None, GOOD])
    alone = [row for at in range(len(whole)) for row in chain(whole.slice(at, 1)).to_pylist()]
    assert alone == chain(whole).to_pylist()
    assert len(chain(whole.slice(0, 0))) == 0


def test_a_job_rewrites_and_counts_alike_on_one_thread_and_on_several(tmp_path):
    texts = [f"{GOOD}[1]\nPlease enable JavaScript now.", "Too short.", None, *TEXTS[:100]]
    for number in range(4):
        write_jsonl(tmp_path / f"in/{number}.jsonl", texts)
    settings = f"source.transforms=[{','.join(CHAIN)}]", "source.block_bytes=25000"
    one, several = (
        prepare(tmp_path / "in", tmp_path / f"out{workers}", *settings, f"execution.workers={workers}")
        for workers in (1, 3)
    )
    expected = verdicts(texts, *CHAIN)
    assert one.documents()[0] == GOOD
    assert one.documents() == [text for reason, text in expected if text and not reason] * 4
    short = sum(reason == "gopher_short_doc" for reason, _ in expected)
    assert one.manifest["documents"]["dropped"]["gopher_short_doc"] == 4 * short
    assert one.hashes() == several.hashes()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("c4_quality:{language:English}", "language=English is not supported"),
        ("c4_quality:{min_num_sentences:-1}", "a whole number, 0 or more or null"),
        ("gopher_repetition:{dup_line_frac:30}", "a number from 0 to 1"),
        ("gopher_quality:{language:de}", "the stop words are English"),
        ("gopher_quality:{stop_words:[a]}", "more than there are stop words"),
        ("fineweb_quality:{stop_chars:[ab]}", "single characters"),
    ],
)
def test_a_wrong_option_is_refused_before_the_job_starts(tmp_path, setting, message):
    source = write_jsonl(tmp_path / "a.jsonl", [GOOD])
    assert message in refusal(source, tmp_path / "out", f"source.transforms={{{setting}}}")
