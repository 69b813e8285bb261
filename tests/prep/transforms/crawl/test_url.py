import gzip
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.errors import UserError
from prep.transforms import pinned_file
from tests.support.curation import pinned, transformed
from tests.support.hub import Hub
from tests.support.jobs import prepare, refusal, write_jsonl


def verdicts(urls, **options):
    entry = pinned("url", **{key: list(map(str, values)) for key, values in options.items()})
    return [each["detail"] for each in transformed(entry, ["text"] * len(urls), url=urls)]


def test_a_domain_blocks_its_hosts_however_they_are_written():
    expected = {
        "https://bad.com": "bad.com",
        "HTTP://me:pw@A.B.Bad.COM.:8080/x?y#z": "bad.com",
        "bad.com:80/x": "bad.com",
        " <http://b%61d.com\\x> ": "bad.com",
        "http://BÜCHER.de/": "xn--bcher-kva.de",
        "http://www.xn--bcher-kva.de/": "xn--bcher-kva.de",
        "http://ｂａｄ。com/": "bad.com",
        "http://any.xxx/": "xxx",
        "http://1.2.3.4:81/": "1.2.3.4",
        "http://[2001:DB8::1]:81/": "[2001:db8::1]",
        f"http://{'a.' * 100_000}bad.com/": "bad.com",
        **dict.fromkeys(["http://notbad.com", "http://bad.com.au", "http://ok.com/bad.com?u=@bad.com"]),
        **dict.fromkeys(["http://bad.com@ok.com/", "http://ok.org", "http://[", "://", "", None]),
    }
    domains = ["Bad.com.", "bücher.de", ".xxx", "1.2.3.4", "[2001:db8::1]", "https://sub.ok.org/"]
    assert verdicts(list(expected), domains=domains) == list(expected.values())


labels = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=2, max_size=4).map(".".join)


@given(st.lists(labels, min_size=1, max_size=5), st.lists(labels, min_size=1, max_size=8))
def test_it_agrees_with_a_search_of_the_list(domains, hosts):
    expected = [any(f".{host}".endswith(f".{domain}") for domain in domains) for host in hosts]
    assert list(map(bool, verdicts([f"http://{host}/" for host in hosts], domains=domains))) == expected


def test_words_match_whole_in_any_case_and_never_across_separators():
    expected = {
        "http://x.com/Best-CASINO_2": "casino",
        "http://casino.x.com/": "casino",
        "http://x.com/?q=free%20money": "free money",
        "http://xn--bcher-kva.de/": "bücher",
        "http://x.com/sexy": "sex",
        "http://x.com/888": "888",
        "http://x.com/gl%C3%BCck": "glück",
        "http://x.com/bu%CC%88cher": "bücher",
        **dict.fromkeys(["http://x.com/casinos", "http://x.com/groups-explained", "http://essex.uk/money"]),
    }
    words = ["Casino", "free-money", "bücher", "sex*", "*groupsex*", 888, "glu\u0308ck"]
    assert verdicts(list(expected), words=words) == list(expected.values())


CLEAN = "a.com\nb.org\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("l.txt", b"\xef\xbb\xbf# Mine\r\n\r\n A.COM \r\nb.org. # why"),
        ("l.txt", "a.com\r\nb.org".encode("utf-16")),
        ("l.txt", b"a.com\rb.org\r"),
        ("l.txt.gz", gzip.compress(CLEAN.encode())),
        ("hosts", b"0.0.0.0 a.com\n127.0.0.1 b.org\n"),
        ("hosts", b"# hosts\n127.0.0.1\ta.com  b.org\n"),
        ("l.txt", b"[Adblock Plus 2.0]\n! Title\n||a.com^\n||b.org^$all\n@@||c.net^\nc.net##.ad\n"),
        ("l.txt", b"https://a.com/\n*.b.org\n"),
        ("l.csv", b'rank,domain,score\n1,"a.com",0.5\n2,b.org,0.7\n'),
    ],
)
def test_a_list_as_people_save_it_is_the_same_list(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    expected = pinned("url", domains=CLEAN.split()).settings.code
    assert pinned("url", domains=[str(tmp_path / name)]).settings.code == expected


@pytest.mark.parametrize("packing", [None, "gztar", "zip", "web"])
def test_ut1s_layout(tmp_path, monkeypatch, packing):
    (folder := tmp_path / "lists" / "adult").mkdir(parents=True)
    files = {
        "domains": "a.com\n",
        "urls": "ok.com/~Bad/\nok.com/p?id=1,2\n",
        "expressions": "(x|y)",
        "usage": "org",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    place = folder.parent
    if packing:
        place = shutil.make_archive(tmp_path / "adult", packing.replace("web", "gztar"), place)
    hub = Hub()
    if packing == "web":
        monkeypatch.setattr(pinned_file, "cache_folder", lambda: tmp_path)
        place = hub.serve("adult.tar.gz", (tmp_path / "adult.tar.gz").read_bytes())
    expected = {
        "http://a.com/": "a.com",
        "https://www.ok.com/%7Ebad": "ok.com/~bad",
        "https://ok.com/~bad/page?x": "ok.com/~bad",
        "https://ok.com/p?id=1,2&x": "ok.com/p?id=1,2",
        **dict.fromkeys(["https://ok.com/", "https://ok.com/~badge", "https://ok.com/p", "http://b.org"]),
    }
    assert verdicts(list(expected), domains=[place]) == list(expected.values())
    if packing == "web":
        assert pinned("url", domains=f"{place}?token=secret").settings.options == {"domains": [place]}
    hub.close()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("l.txt", b"", "only empty lists"),
        ("l.txt", b"<!DOCTYPE html>\n<html>", "is a web page"),
        ("l.txt", b"Too many requests\n", "1 line with no domain, such as 'too many requests'"),
        ("l.txt", gzip.compress(CLEAN.encode()), "is not text"),
        ("l.txt.gz", gzip.compress(CLEAN.encode())[:-9], "is cut off"),
        ("l.tar.gz", gzip.compress(b"x" * 2000), "is cut off, corrupt"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message) as error:
        pinned("url", domains=[str(tmp_path / name)])
    assert "source.exclude" not in str(error.value)


def test_a_tables_header_is_not_blocked_as_words(tmp_path):
    (tmp_path / "words.CSV").write_text("word,category\ncasino,games\n")
    with pytest.raises(UserError, match="is a table"):
        pinned("url", words=[str(tmp_path / "words.CSV")])


@pytest.mark.parametrize(
    "options", [{"domains": "blocked.txt"}, {"domains": "lists/adult"}, {"words": "w.txt"}]
)
def test_a_mistyped_file_is_not_taken_for_an_entry(options):
    with pytest.raises(UserError, match="there is no list at"):
        pinned("url", **options)


def test_a_job_drops_by_both_lists_and_notices_an_edit(tmp_path):
    urls = ["http://a.com/", "http://b.com/casino", "http://c.com/"]
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": url, "url": url} for url in urls])
    (words := tmp_path / "words.txt").write_text("# Gambling\ncasino, poker\n")
    options = "source.transforms.url.domains=[a.com]", f"source.transforms.url.words={words}"
    assert prepare(source, tmp_path / "out", *options).documents() == urls[2:]
    words.write_text("poker\n")
    assert "holds the output of another job" in refusal(source, tmp_path / "out", *options)
    assert "has no column 'url'" in refusal(
        write_jsonl(tmp_path / "b.jsonl", ["x"]), tmp_path / "x", *options
    )
    assert "Set its domains or its words" in refusal(source, tmp_path / "x", "source.transforms=[url]")
