"""Folders of source code as people have them, with pictures, builds, test data and web pages."""

import gzip
import io
import zipfile

import pytest

from tests.support.inputs import write
from tests.support.jobs import prepare, refusal, shardmill, write_parquet
from tests.support.repositories import FIM, REPOSITORIES, documents_of, expected

CODE = {
    "calc/README.md": "# calc\n",
    "calc/end.py": "END = '<|endoftext|>'\r\n" * 200,
    "calc/package.json": '{"name": "calc"}\n',
    "calc/tests/cases.jsonl": '{"text": "one"}\n{"text": "two"}\n',
    "site/index.html": "<html><body><p>Hello</p></body></html>",
    "site/app.js": "run()",
}


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def folder(tmp_path, files):
    for name, data in files.items():
        write(tmp_path / "in" / name, data)
    return tmp_path / "in"


def as_documents(files):
    names = ("repo_name", "path", "content")
    return expected([dict(zip(names, [*name.split("/", 1), files[name]], strict=True)) for name in files])


@pytest.mark.parametrize("setting", ["source.format=auto", "source.format=text"])
def test_each_text_file_is_read_as_it_is_and_no_binary_one(tmp_path, setting):
    binary = {
        "calc/logo.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "calc/weights.bin": bytes(range(8)),
        "calc/manual.pdf": b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n",
        "calc/model.onnx": "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
        "calc/vendor.zip": zipped({"a.txt": "packed"}),
        "calc/cache.dat": gzip.compress(b"packed"),
    }
    wide = {"site/app.rc": "ICON é"}
    source = folder(tmp_path, CODE | binary | {"calc/.git/config": "[core]"})
    write(source / "site/app.rc", wide["site/app.rc"].encode("utf-16"))
    write_parquet(source / "calc/tests/table.parquet", {"text": ["row"]})
    output = prepare(source, tmp_path / "out", *REPOSITORIES, setting)
    assert sorted(documents_of(output)) == as_documents(CODE | wide)
    assert "without its 7 binary files" in output.result.err
    assert "2 of 2 sampled" in shardmill("verify", output.folder).out


@pytest.mark.parametrize("is_packed", [False, True])
def test_html_is_code_even_if_it_is_most_of_the_input(tmp_path, is_packed):
    files = {name: text for name, text in sorted(CODE.items()) if name.startswith("site/")}
    source = folder(tmp_path, {"site.zip": zipped(files)} if is_packed else files)
    output = prepare(source, tmp_path / "out", *REPOSITORIES, f"{FIM}.repositories=false")
    assert documents_of(output) == list(files.values())
    assert "Warning" not in output.result.err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"main.py": "pass", "src/a.py": "pass"}, "is in no repository"),
        ({"all.zip": zipped({"a/a.py": "pass", "b/b.py": "pass"})}, "Unpack it"),
        ({"a/a.js": "run()", "a/lock.json": '{"name": "most of the bytes"}'}, "set source.format=text"),
        ({"a.parquet": b"PAR1" + bytes(99)}, "cut off, corrupt"),
    ],
)
def test_refusals(tmp_path, files, message):
    assert message in refusal(folder(tmp_path, files), tmp_path / "out", *REPOSITORIES)
