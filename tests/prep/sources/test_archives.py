"""Members of tar and zip archives are read as the files of a folder are."""

import gzip
import io
import json
import random
import tarfile
import tracemalloc
import zipfile

import pyarrow as pa
import pytest

from prep.errors import UserError
from prep.recipe import Source
from prep.sources import archives, members, readers
from prep.sources.files import Slice
from prep.sources.selection import source_file
from prep.storage import stat
from prep.transforms.pipeline import TransformPipeline
from tests.support.hub import Hub
from tests.support.inputs import COMPRESSORS, FORMS, as_jsonl, read_texts, table_of, write
from tests.support.jobs import prepare, prose, refusal, shardmill

TEXTS = prose(12)
LINES = as_jsonl(table_of(TEXTS))
PICTURE = b"\xff\xd8\xff\xe0\0\x10JFIF\0" + bytes(200)


def as_tar(files, tar_format=tarfile.PAX_FORMAT):
    """`files` is a dict or a list of pairs."""
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w", format=tar_format) as packed:
        for name, data in files.items() if isinstance(files, dict) else files:
            data = data.encode() if isinstance(data, str) else data
            (member := tarfile.TarInfo(name)).size = len(data)
            packed.addfile(member, io.BytesIO(data))
    return sink.getvalue()


def as_zip(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", method) as packed:
        packed.writestr("a folder/", "")
        for name, data in files.items():
            packed.writestr(name, data)
    return sink.getvalue()


PACKERS = {
    "a.tar": as_tar,
    "gnu.TAR": lambda files: as_tar(files, tarfile.GNU_FORMAT),
    "a.tgz": lambda files: gzip.compress(as_tar(files)),
    "a.tar.zst": lambda files: COMPRESSORS["zst"](as_tar(files)),
    "a.tar.bz2": lambda files: COMPRESSORS["bz2"](as_tar(files)),
    "subset_data.xz": lambda files: COMPRESSORS["xz"](as_tar(files)),
    "a.tar.lz4": lambda files: pa.compress(as_tar(files), "lz4", asbytes=True),
    "a.zip": as_zip,
    "stored.jsonl.zip": lambda files: as_zip(files, zipfile.ZIP_STORED),
}


@pytest.mark.parametrize("name", PACKERS)
def test_members_of_every_format_plain_and_compressed(tmp_path, name):
    forms = [form for form in FORMS if form != "a.wet"]  # A crawl is read only by itself.
    if name not in ("a.tgz", "a.zip"):  # The others differ from these two only in how they are unpacked.
        forms = ["a.parquet", "a.jsonl"]
    files = {
        f"./{'é' * 60}/{number}-{form}": FORMS[form](table_of(TEXTS)) for number, form in enumerate(forms)
    }
    files |= {f"{member}.gz": gzip.compress(data) for member, data in files.items()} | {"empty.jsonl": b""}
    source = write(tmp_path / name, PACKERS[name](files))
    assert read_texts(source, block_bytes=1000) == TEXTS * 2 * len(forms)


@pytest.mark.parametrize("form", FORMS)
def test_a_member_too_large_for_memory(tmp_path, monkeypatch, form):
    monkeypatch.setattr(members, "MEMBER_BYTES_IN_MEMORY", 100)
    monkeypatch.setattr(archives, "MEMBER_BYTES_IN_MEMORY", 100)
    files = {f"{number}-{form}": FORMS[form](table_of(TEXTS)) for number in range(2)}
    assert read_texts(write(tmp_path / "a.tgz", PACKERS["a.tgz"](files))) == TEXTS * 2


def test_archives_in_an_archive_are_named_in_the_index_and_verified(tmp_path):
    inner = {"1-data.xz": PACKERS["subset_data.xz"]({"b.txt": "one", "a.txt": "two"})}
    inner["2.zip"] = as_zip({"in/c.jsonl.gz": gzip.compress(LINES)})
    source = write(tmp_path / "in/web.tar", as_tar(inner))
    write(tmp_path / "in/README.md", "About this data set")
    output = prepare(tmp_path / "in", tmp_path / "out")
    assert output.documents() == ["one", "two", *TEXTS]
    assert "web.tar holds both records" in output.result.err
    assert [(row["file"], row["row"]) for row in output.index()][:4] == [
        ("web.tar/1-data.xz/b.txt", 0),
        ("web.tar/1-data.xz/a.txt", 0),
        ("web.tar/2.zip/in/c.jsonl.gz", 0),
        ("web.tar/2.zip/in/c.jsonl.gz", 1),
    ]
    verified = shardmill("verify", tmp_path / "out", "--samples=2000")
    assert verified.code == 0
    assert "14 of 14 sampled documents read and encoded again" in verified.out
    write(source, as_tar(inner | {"1-data.xz": PACKERS["subset_data.xz"]({"b.txt": "two", "a.txt": "one"})}))
    assert "no longer gives these tokens" in shardmill("verify", tmp_path / "out", "--samples=2000").err


def samples(count):
    for number in range(count):
        yield f"{number}.cls", "7"
        yield f"{number}.jpg", PICTURE
        yield f"{number}.json", json.dumps({"caption": f"From JSON {number}"}, indent=4)
        yield f"{number}.txt", f"Caption {number}"


def test_webdataset(tmp_path):
    source = write(tmp_path / "00000.tar", as_tar(samples(3)))
    output = prepare(source, tmp_path / "out")
    assert output.documents() == ["Caption 0", "Caption 1", "Caption 2"]
    assert "6 ignored_member, 3 unread_member" in output.result.out
    assert "00000.tar/0.json is not read" in output.result.err
    assert prepare(source, tmp_path / "quiet", "source.exclude=*.json").result.err == ""
    from_json = prepare(source, tmp_path / "json", "source.text_column=caption")
    assert from_json.documents() == ["From JSON 0", "From JSON 1", "From JSON 2"]


def test_members_with_partition_folders_and_records_under_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "REREAD_BYTES", 100_000)
    content = json.dumps({"data": ["one", "two"], "more": ["x"] * 99_999}).encode()
    source = write(tmp_path / "a.tar", as_tar({"lang=de/a.json": content, "lang=en/a.json": content}))
    job = "source.field=data", "source.template.default={lang} {text}", "source.max_document_bytes=9k"
    assert prepare(source, tmp_path / "out", *job).documents() == ["de one", "de two", "en one", "en two"]


def test_what_is_beside_the_data_in_an_archive(tmp_path):
    files = {"README.md": "About", "__MACOSX/._a.jsonl": "\0", "get.sh": "wget", "a.jsonl": LINES}
    files |= {"old/b.jsonl": LINES, "a.jsonl.1": LINES[:99]}
    source = write(tmp_path / "a.zip", as_zip(files))
    assert read_texts(source, exclude=("a.zip/old",)) == [*["ignored_member"] * 3, *TEXTS, "unread_member"]


def test_a_tree_of_code_in_an_archive(tmp_path):
    files = {"README.md": "About", "main.py": "print(1)", "a.o": b"\x7fELF\0\0", "package.json": "{}"}
    source = write(tmp_path / "a.tar", as_tar(files))
    assert read_texts(source) == ["About", "print(1)", "unread_member", "unread_member"]
    assert read_texts(source, format="text") == ["About", "print(1)", "unread_member", "{}"]


def test_source_format_names_the_members_or_the_archive(tmp_path):
    source = write(tmp_path / "a.tar", as_tar({"part-0": LINES.replace(b'"text"', b'"body"')}))
    assert "a.tar/part-0 seems to hold records" in refusal(source, tmp_path / "out")
    output = prepare(source, tmp_path / "out", "source.format=jsonl", "source.text_column=body")
    assert output.documents() == TEXTS
    assert read_texts(write(tmp_path / "download", as_zip({"a.jsonl": LINES})), format="archive") == TEXTS


def test_excluding_other_members_makes_another_job(tmp_path):
    source = write(tmp_path / "a.tar", as_tar({"a.txt": "one", "b.txt": "two"}))
    assert prepare(source, tmp_path / "out", "source.exclude=[a.txt,*.tar]").documents() == ["two"]
    assert "1 of 1 sampled" in shardmill("verify", tmp_path / "out").out
    assert "source.exclude was" in refusal(source, tmp_path / "out", "source.exclude=b.txt")
    scratch = f"scratch.uri={tmp_path}/scratch", "scratch.keep=true"
    for number, (name, left) in enumerate({"a.txt": "two", "b.txt": "one"}.items()):
        assert prepare(source, tmp_path / str(number), f"source.exclude={name}", *scratch).documents() == [
            left
        ]


@pytest.fixture(scope="module")
def server():
    hub = Hub()
    yield hub
    hub.close()


@pytest.mark.parametrize("name", ["a.tar", "subset_data.xz", "stored.jsonl.zip"])
def test_a_remote_archive_is_read_in_few_requests(server, name):
    noise = random.Random(0)
    files = {f"{number}.txt": noise.randbytes(40_000).hex() for number in range(30)}
    data = PACKERS[name](files)
    for ranges in (True, False):
        before, url = len(server.requests), server.serve(name, data, ranges=ranges)
        assert read_texts(f"{url}?signature=secret") == list(files.values())
        assert len(server.requests) - before <= 20


def test_the_stored_bytes_of_a_batch_are_those_of_its_member(tmp_path):
    """`shardmill plan` scales its sample by them. Many members are unpacked before the first is read."""
    files = {f"{number}.txt": text for number, text in enumerate(prose(50, words=600))}
    path = write(tmp_path / "a.tgz", PACKERS["a.tgz"](files))
    request = TransformPipeline.of(Source()).request
    piece = Slice.whole(source_file(stat(str(path)), path.name, "auto"))
    sizes = [batch.stored_bytes for batch in readers.read(piece, request)]
    assert sum(sizes) == path.stat().st_size
    assert max(sizes) < 3 * sum(sizes) / 50


def test_links_are_not_followed_and_no_path_leaves_the_archive(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as packed:
        packed.add(write(tmp_path / "a.txt", "one"), "../../a.txt")
        for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
            (link := tarfile.TarInfo(f"link{kind.decode()}.txt")).type = kind
            link.linkname = str(tmp_path / "a.txt")
            packed.addfile(link)
    output = prepare(tmp_path / "a.tar", tmp_path / "out")
    assert [row["file"] for row in output.index()] == ["a.tar/a.txt"]
    assert "2 ignored_member" in output.result.out


def test_a_bad_record_is_named_by_its_member_and_line(tmp_path):
    source = write(tmp_path / "a.tar", as_tar({"a.jsonl": LINES, "b.jsonl": b'{"text": "a"}\n{oops\n'}))
    assert f"{source}/b.jsonl, row 1: at line 2, it is not JSON" in refusal(source, tmp_path / "failed")
    prepare(source, tmp_path / "out", "source.on_error=skip")
    skipped = json.loads((tmp_path / "out/skipped.jsonl").read_text())
    assert (skipped["file"], skipped["row"], skipped["line"]) == ("a.tar/b.jsonl", 1, 2)


TAR = as_tar({"a.txt": "one", "b.txt": "two"})
ZIP = as_zip({"a.txt": "Some words"}, zipfile.ZIP_STORED)
FLAG = ZIP.rindex(b"PK\1\2") + 8
HUGE_HEADER = tarfile.TarInfo("x")
HUGE_HEADER.type, HUGE_HEADER.size = tarfile.XHDTYPE, 1 << 32


def nested(depth):
    return as_tar({"a.tar": nested(depth - 1)}) if depth else TAR


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        *(("a.tar", TAR[:size], "is cut off") for size in (100, 513, 1000, 1024, 1100, 1537, 2048)),
        ("a.tar", TAR[:1024] + b"?" + TAR[1025:], "bad checksum"),
        ("a.tar", HUGE_HEADER.tobuf(), "a header claims"),
        ("a.tar", TAR + TAR, "several archives joined"),
        ("a.tar", as_tar([("a.txt", "old"), ("./a.txt", "new")]), "holds a.txt twice"),
        ("a.tar", nested(4), "is nested in 4 archives"),
        ("a.tgz", gzip.compress(TAR)[:-8] + bytes(8), "CRC check failed"),
        ("a.zip", ZIP[:-30], "is cut off"),
        ("a.zip", ZIP.replace(b"words", b"wards"), "Bad CRC"),
        ("a.zip", ZIP[:FLAG] + b"\1" + ZIP[FLAG + 1 :], "a.txt is encrypted"),
        ("a.zip", ZIP[: FLAG + 2] + b"\x09" + ZIP[FLAG + 3 :], "such as Deflate64"),
        ("a.zip", as_zip({"a.jsonl.gz": gzip.compress(LINES)[:-20]}), "a.jsonl.gz is cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_archive_is_refused(tmp_path, name, data, said):
    with pytest.raises(UserError, match=f"{name}.*{said}"):
        read_texts(write(tmp_path / name, data))


def test_an_archive_that_declares_too_much_is_refused_before_it_is_unpacked(tmp_path):
    """Neither holds the bytes that it declares, so unpacking would end in another error."""
    (member := tarfile.TarInfo("a.jpg")).size = 1 << 40
    size = ZIP.rindex(b"PK\1\2") + 24
    for name, data in {
        "a.tar": member.tobuf(),
        "a.zip": ZIP[:size] + b"\0\0\0\xf0" + ZIP[size + 4 :],
    }.items():
        with pytest.raises(UserError, match=f"{name} unpacks to over 1,073,741,824 bytes"):
            read_texts(write(tmp_path / name, data))


@pytest.mark.parametrize("inner", ["a.tar.bz2", "a.txt.bz2", "padding"])
def test_the_limit_covers_all_that_an_archive_holds(tmp_path, inner):
    text = (b"a" * 99_987 + b"<|endoftext|>") * 10
    data = COMPRESSORS["bz2"](as_tar({"a.txt": text}) if "tar" in inner else text)
    tar = TAR + bytes(2 << 20) if inner == "padding" else as_tar({f"{n}/{inner}": data for n in range(5)})
    with pytest.raises(UserError, match=r"outer\.tar\.bz2 unpacks to over"):
        read_texts(write(tmp_path / "outer.tar.bz2", COMPRESSORS["bz2"](tar)), max_document_bytes=100_000)


@pytest.mark.parametrize("suffix", ["", ".zst"])
def test_an_archive_that_unpacks_to_too_much_yields_nothing_once_it_is_suspect(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(readers.archive, "BYTES_BEFORE_SUSPICION", 100_000)
    monkeypatch.setattr(members, "MEMBERS_PREVIEWED", 2)
    text = COMPRESSORS["zst"](b"a" * 500_000) if suffix else b"a" * 500_000
    path = write(
        tmp_path / "a.tzst", COMPRESSORS["zst"](as_tar({f"{n}.txt{suffix}": text for n in range(9)}))
    )
    piece = Slice.whole(source_file(stat(str(path)), path.name, "auto"))
    with pytest.raises(UserError, match="unpacks to over 4,000,000 bytes"):
        next(readers.read(piece, TransformPipeline.of(Source(max_document_bytes=1_000_000)).request))
    assert len(read_texts(path, max_document_bytes=2_000_000)) == 9


def test_a_tar_archive_keeps_no_list_of_its_members(tmp_path):
    def peak(count):
        path = write(tmp_path / f"{count}.tar", as_tar({f"{number}.txt": "a" for number in range(count)}))
        file = source_file(stat(str(path)), path.name, "auto")
        with path.open("rb") as stored:
            listing = archives.members(file, stored, archives.Allowance("", 1 << 30))
            next(listing)
            tracemalloc.start()
            for _ in range(count - 1):
                next(listing)
            size = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return size

    assert peak(200) < 2 * peak(20)


def test_an_archive_beside_what_was_unpacked_from_it(tmp_path):
    write(tmp_path / "records/a.zip", as_zip({"a.jsonl": LINES}))
    write(tmp_path / "records/a.jsonl", LINES)
    output = prepare(tmp_path / "records", tmp_path / "one")
    assert output.documents() == TEXTS
    assert "will not be read: a.zip" in output.result.err
    both = prepare(f"[{tmp_path}/records,{tmp_path}/records/a.zip]", tmp_path / "both")
    assert both.documents() == TEXTS * 2
    assert "will not be read" not in both.result.err
    write(tmp_path / "texts/a.zip", as_zip({"a/b.txt": "one"}))
    write(tmp_path / "texts/a/b.txt", "one")
    assert "holds both a/b.txt and a.zip" in prepare(tmp_path / "texts", tmp_path / "two").result.err


def test_other_text_after_many_txt_members_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(members, "MEMBERS_PREVIEWED", 2)
    files = {"a.txt": "one", "b.txt": "two", "c.md": "three", "README.md": "About"}
    assert read_texts(write(tmp_path / "a.tar", as_tar(files))) == ["one", "two", "three", "ignored_member"]


def test_one_pair_of_fixtures_does_not_make_code_a_webdataset(tmp_path):
    files = {"a.py": "one", "b.py": "two", "case.txt": "three", "case.json": "{}"}
    assert read_texts(write(tmp_path / "a.tar", as_tar(files))) == ["one", "two", "three", "unread_member"]


def test_a_webdatasets_other_fields_are_not_documents(tmp_path):
    files = {"0.id": "7", "0.txt": "one", "1.id": "8", "1.txt": "two"}
    texts = read_texts(write(tmp_path / "a.tar", as_tar(files)))
    assert texts == ["unread_member", "one", "unread_member", "two"]


@pytest.mark.parametrize(
    ("name", "data", "exclude"),
    [
        ("a.jsonl.gz", gzip.compress(LINES), ()),
        ("cache-0123456789abcdef.arrow", FORMS["stream.arrow"](table_of(TEXTS)), ()),
        ("_delta_log/0.json", b"{}", ("_delta_log",)),
    ],
    ids=["compressed", "datasets", "delta"],
)
def test_copies_within_an_archive_are_warned_of(tmp_path, caplog, name, data, exclude):
    read_texts(write(tmp_path / "a.tar", as_tar({"a.jsonl": LINES, "b.jsonl.gz": gzip.compress(LINES)})))
    assert not caplog.text
    read_texts(write(tmp_path / "b.tar", as_tar({"a.jsonl": LINES, name: data})), exclude=exclude)
    assert caplog.text.count(f"b.tar holds {name}") == 1


def test_a_tar_beside_its_tgz_is_read_once(tmp_path):
    for name in ("a.tar", "a.tgz"):
        write(tmp_path / name, PACKERS[name]({"a.jsonl": LINES}))
    assert read_texts(tmp_path) == TEXTS


def test_text_that_has_ustar_where_tar_has_it(tmp_path):
    text = "x" * 256 + "mustard"
    assert read_texts(write(tmp_path / "a.gz", gzip.compress(text.encode()))) == [text]
