import csv
import json
import re
import shutil

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.errors import UserError
from prep.transforms.crawl.ngram_index import NgramIndex, Ngrams
from tests.support.curation import pinned, transformed
from tests.support.jobs import prepare, prose, refusal, shardmill, write_jsonl, write_parquet

pytestmark = pytest.mark.slow

QUESTION = "A farmer's ducks lay 16 eggs a day, and she sells each for $2. How much does she earn in a week?"
ANSWER = "She sells sixteen eggs for two dollars each, which over seven days comes to 224 dollars."
SHORT = "Which river runs through the old town of Ljubljana?"
CHINESE = "小明有五个苹果，他给了小红两个，请问他还剩下几个苹果？"
ITEMS = [
    {"question": QUESTION, "answer": ANSWER},
    {"question": SHORT, "answer": "The Ljubljanica"},
    {"question": CHINESE, "answer": "下列说法正确的是"},
    {"question": "Who first climbed Mount Triglav?", "answer": "Four men from Bohinj"},
    {"question": f"Sum {' '.join(map(str, range(30)))}", "answer": "again " * 20},
]


@pytest.fixture
def quiz(tmp_path):
    return write_jsonl(tmp_path / "quiz.jsonl", ITEMS)


def details(texts, against, **options):
    entry = pinned("decontaminate", against=[str(each) for each in against], **options)
    return [record["detail"] for record in transformed(entry, texts)]


def test_what_counts_as_an_overlap(quiz):
    words = QUESTION.split()
    expected = {
        f"See: {QUESTION.upper().replace(' ', ' -- ')}!": "quiz: line 1",
        "\n".join(ANSWER.split()[2:14]): "quiz: line 1",
        f"Quiz night. {SHORT} Nobody knew.": "quiz: line 2",
        f"例题{CHINESE.replace('，', ' ')}答案": "quiz: line 3",
        "who first climbed mount triglav: four men from bohinj": "quiz: line 4",
        f"{SHORT} {QUESTION}": "quiz: line 1",
        " ".join(ANSWER.split()[2:13]): None,
        " ".join([*words[:4], "17", *words[5:12], "$3", *words[13:]]): None,
        SHORT.replace("Ljubljana", "Prague"): None,
        CHINESE[:18]: None,
        "The Ljubljanica. Who first climbed Mount Triglav? 下列说法正确的是": None,
        f"{ITEMS[4]['question']}, {ITEMS[4]['answer']}": None,
        "": None,
        None: None,
    }
    assert details(list(expected), [quiz]) == list(expected.values())
    assert details([ANSWER, QUESTION], [quiz], columns=["question"]) == [None, "quiz: line 1"]


def test_an_answer_that_is_mostly_arithmetic_is_matched_only_whole(tmp_path):
    answer = "Red kites: 18/2=<<18/2=9>>9\nBlue kites: 9/3=<<9/3=3>>3 kites\n#### 3"
    against = [write_jsonl(tmp_path / "sums.jsonl", [{"answer": answer}])]
    assert details([f"So {answer}.", answer[:-6]], against) == ["sums: line 1", None]


def test_a_template_that_many_items_share_matches_nothing(tmp_path):
    template = "Read the following question with care and then choose the best of the four answers below."
    items = [{"id": f"q{at}", "prompt": f"{template} {text}"} for at, text in enumerate(prose(11, words=400))]
    against = [write_jsonl(tmp_path / "exam.jsonl", items)]
    assert details([template, items[3]["prompt"]], against) == [None, "exam: q3"]


def serial_overlaps(fields, documents, shortest, longest):
    def words(text):
        return re.findall("[a-z0-9]+", text.lower())

    def runs(text, length):
        return [tuple(words(text)[at : at + length]) for at in range(len(words(text)) - length + 1)]

    def telling(text, length, least):
        return {run for run in runs(text, length) if 3 * len({*run} - {"1", "2", "x"}) >= least}

    found = set()
    for item, text in enumerate(fields):
        whole = max(shortest, len(words(text)))
        length = longest if telling(text, longest, longest) else whole
        wanted = telling(text, longest, longest) or telling(text, whole, shortest)
        found |= {(at, item) for at, document in enumerate(documents) if wanted & {*runs(document, length)}}
    return found


WORDS = st.sampled_from(["aa ", "AA, ", "bb\n", "cc-", "1 ", "2  ", "x."])
TEXTS = st.lists(st.lists(WORDS, max_size=14).map("".join), min_size=1, max_size=6)


@given(TEXTS, TEXTS, st.integers(1, 4), st.integers(0, 3))
def test_it_agrees_with_a_serial_version(fields, others, shortest, more):
    documents = [*others, *(other + field[3:] for other, field in zip(others, fields, strict=False)), *fields]
    items = pa.array(range(len(fields)), pa.int32()).to_numpy()
    ngrams = Ngrams.of(pa.array(fields, pa.large_string()), items, shortest, shortest + more)
    index = NgramIndex.of(ngrams.distinctive(len(fields)), shortest, shortest + more)
    found = index.search(pa.array(documents, pa.large_string()))
    expected = serial_overlaps(fields, documents, shortest, shortest + more)
    assert sorted(zip(found.texts, found.items, strict=True)) == sorted(expected)


def test_a_benchmark_may_have_any_format_and_nested_columns(tmp_path):
    nested = {"task_id": ["T/0"], "turns": [[{"content": QUESTION}]], "score": [1]}
    write_parquet(tmp_path / "chat.parquet", nested)
    (tmp_path / "lines.txt").write_bytes(f"\ufeff{SHORT}\r\n\r\n{ANSWER}\r\n".encode())
    (tmp_path / "table.csv").write_text(f'Text,label\n"{CHINESE}",1\n')
    against = [tmp_path / name for name in ("chat.parquet", "lines.txt", "table.csv")]
    found = details([QUESTION, SHORT, ANSWER, CHINESE], against)
    assert found == ["chat: T/0", "lines: line 1", "lines: line 3", "table: row 0"]
    assert details([QUESTION], against[:1], columns=["turns.content"]) == ["chat: T/0"]
    for name, item in zip("ab", ITEMS, strict=False):
        write_jsonl(tmp_path / "suite" / f"{name}.jsonl", [item])
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "suite")
    assert details([SHORT], [tmp_path / "suite"]) == ["suite: b.jsonl, line 1"]
    assert details([SHORT], [archive]) == ["packed: packed.zip/b.jsonl, row 0"]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_the_first_item_of_a_table_without_a_header_is_searched_for(tmp_path, name, delimiter):
    with (tmp_path / name).open("w") as file:
        csv.writer(file, delimiter=delimiter).writerows([[QUESTION, "A"], [SHORT, "B"], [CHINESE, "A"]])
    assert details([QUESTION, SHORT], [tmp_path / name]) == ["a: line 1", "a: row 0"]


def test_a_benchmark_that_is_one_json_object_has_the_items_within_it(tmp_path):
    items = [{"input": text} for text in (*prose(9), QUESTION)]
    layouts = {
        "examples[9]": {"name": "quiz", "keywords": ["easy"], "examples": items},
        "q9": {f"q{at}": item for at, item in enumerate(items)},
        "line 1": {"question": QUESTION, "choices": items[:4]},
    }
    for place, layout in layouts.items():
        (tmp_path / "a.json").write_text(json.dumps(layout))
        assert details([QUESTION], [tmp_path / "a.json"]) == [f"a: {place}"]


def test_a_benchmark_that_could_find_nothing_is_refused(quiz, tmp_path):
    (broken := tmp_path / "broken.jsonl").write_text(f"{json.dumps(ITEMS[0])}\n{{oops\n")
    for against, options, message in [
        (
            [quiz],
            {"columns": ["questoin"]},
            r"no benchmark has text in such a column\. Did you mean question\?",
        ),
        ([write_jsonl(tmp_path / "a.jsonl", ["Yes"])], {}, "no distinctive text of at least 8 words"),
        ([write_jsonl(tmp_path / "b.jsonl", [])], {}, "holds no items"),
        ([tmp_path / "quizz.jsonl"], {}, r"does not exist\. Did you mean quiz.jsonl\?"),
        ([broken], {}, "broken.jsonl, line 2"),
        ([], {}, "against is empty"),
    ]:
        with pytest.raises(UserError, match=message):
            details([], against, **options)


CLEAN = prose(30)
CORPUS = [QUESTION, *CLEAN[:10], f"{SHORT} {ANSWER}", SHORT, SHORT, *CLEAN[10:]]
FOUND = [{"item": "line 1", "documents": 2}, {"item": "line 2", "documents": 3}]


def findings(output):
    return json.loads((output.folder / "contamination.json").read_text())


@pytest.mark.parametrize("drop", [True, False])
@pytest.mark.parametrize(
    "shaping", [(), ("shuffle.mode=global", "dedup.mode=minhash", "output.format=text_jsonl")]
)
def test_a_job_reports_the_share_of_each_benchmark_that_it_found(quiz, tmp_path, drop, shaping):
    other = write_parquet(
        tmp_path / "<b>.parquet", ["Nobody has ever written these very words in this order."]
    )
    key = "source.transforms.decontaminate"
    options = f"{key}.against=[{quiz},'{other}']", f"{key}.drop={drop}", "source.block_bytes=1000", *shaping
    output = prepare(write_jsonl(tmp_path / "in.jsonl", CORPUS), tmp_path / "out", *options)
    assert output.manifest["documents"]["dropped"].get("contaminated", 0) == 4 * drop
    if not shaping:
        assert output.documents() == (CLEAN if drop else CORPUS)
    counts = {"items": 5, "items_searched": 4, "items_found": 2, "documents": 4}
    assert findings(output)[0] == {"benchmark": "quiz", "dropped": drop, **counts, "found": FOUND}
    assert (findings(output)[1]["items_found"], findings(output)[1]["documents"]) == (0, 0)
    page = (output.folder / "report.html").read_text()
    assert re.search(r"quiz.*40\.0%.*&lt;b&gt;", page[page.index("Benchmarks") :], re.DOTALL)
    assert "quiz: 2 of 5 items" in output.result.out + output.result.err
    assert shardmill("verify", output.folder).code == 0


def test_only_the_documents_that_the_budget_reaches_count_and_an_edit_is_another_job(quiz, tmp_path):
    options = f"source.transforms.decontaminate.against={quiz}", "budget.tokens=50"
    output = prepare(source := write_jsonl(tmp_path / "in.jsonl", CORPUS), tmp_path / "out", *options)
    assert findings(output)[0]["found"] == [{"item": "line 1", "documents": 1}]
    write_jsonl(quiz, ITEMS[:2])
    assert "holds the output of another job" in refusal(source, tmp_path / "out", *options)


def test_a_mixture_adds_up_its_sources(quiz, tmp_path):
    sources = [
        f"mixture.{name}={{weight:1,path:'{write_jsonl(tmp_path / f'{name}.jsonl', CORPUS)}'}}"
        for name in "ab"
    ]
    options = f"source.transforms.decontaminate.against={quiz}", "budget.tokens=12000"
    (found,) = findings(prepare("[]", tmp_path / "out", *sources, *options))
    assert (found["items_found"], found["documents"]) == (2, 8)


def test_when_it_only_reports_a_column_names_the_item(quiz):
    records = transformed(pinned("decontaminate", against=str(quiz), drop=False), [SHORT, "Other."])
    assert [(each["reason"], each["contaminated"]) for each in records] == [
        (None, "quiz: line 2"),
        (None, None),
    ]
