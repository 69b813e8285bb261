"""What a real browser makes of the report."""

import os
import shutil
import subprocess

import pytest

from tests.support.jobs import prepare, write_jsonl
from tests.support.pages import HOSTILE, Page

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)


def test_in_a_browser_markup_in_a_document_or_a_name_stays_text(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    write_jsonl(
        tmp_path / 'in/"><script>document.title = 2<.jsonl',
        [HOSTILE, {"id": HOSTILE, "text": f"Too long: {HOSTILE}"}],
    )
    # As one token, the markup reaches the page in one piece, and also among the commonest tokens.
    added = "tokenizer.add_tokens=['<script>']", "tokenizer.special_text=control"
    folder = prepare(
        tmp_path / "in", tmp_path / "out", *added, f"source.filter.max_characters={len(HOSTILE)}"
    ).folder
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    command = [chromium, *FLAGS.split(), *["--no-sandbox"] * as_root, f"--user-data-dir={tmp_path}/profile"]
    command.append((folder / "report.html").as_uri())
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True).stdout
    shown = Page(dom)
    assert "<title>out · shardmill report</title>" in dom
    escaped = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    assert shown.text.count(escaped) == 3  # A kept document, and a dropped one's id and text.
    assert f"id {escaped}Too long: {escaped}" in shown.text
    assert '"><script>document.title = 2<.jsonl' in shown.text
    assert {"svg", "rect", "polyline"} <= shown.tags
    assert not shown.tags & {"script", "img", "link"}
    assert not shown.attributes & {"src", "href", "onerror"}
