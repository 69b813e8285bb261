import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import fasttext
import pytest

from prep.errors import UserError
from prep.transforms import pinned_file
from prep.transforms.fasttext_model import FastTextModel
from prep.transforms.pinned_file import PinnedFile
from tests.support.fasttext_models import train
from tests.support.hub import Hub
from tests.support.jobs import sha256

DATA = b"weights" * 1000


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    (folder := tmp_path / "cache").mkdir()
    monkeypatch.setattr(pinned_file, "cache_folder", lambda: folder)
    return folder / "files"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    hub.serve_this_process(monkeypatch, tmp_path)
    yield hub
    hub.close()


def test_a_web_file_is_downloaded_once_for_each_machine(hub, cache):
    url = hub.serve("m.bin", DATA)
    first, again = PinnedFile.find(url), PinnedFile.find(url)
    assert first.sha256 == again.sha256 == sha256(DATA)
    assert again.path().read_bytes() == DATA
    assert hub.bytes_served // len(DATA) == 1
    shutil.rmtree(cache)  # As on another node.
    with ThreadPoolExecutor(4) as workers:
        assert {path.read_bytes() for path in workers.map(PinnedFile.path, [first] * 4)} == {DATA}
    assert hub.bytes_served // len(DATA) == 2


def test_a_damaged_copy_is_downloaded_again_and_a_changed_original_is_refused(hub):
    file = PinnedFile.find(hub.serve("m.bin", DATA, ranges=False))
    file.path().write_bytes(DATA[::-1])
    assert file.path().read_bytes() == DATA
    file.path().unlink()
    url = hub.serve("m.bin", DATA.upper(), ranges=False)
    with pytest.raises(UserError, match="is not the file that the driver read"):
        file.path()
    assert PinnedFile.find(url).sha256 == sha256(DATA.upper())


def test_what_a_killed_download_left_is_removed_by_the_next(hub, cache, monkeypatch):
    def die(remote, copy, _):
        copy.write(remote.read(100))
        raise KeyboardInterrupt

    url = hub.serve("m.bin", DATA)
    with monkeypatch.context() as patch:
        patch.setattr("shutil.copyfileobj", die)
        patch.setattr("pathlib.Path.unlink", lambda *_, **__: None)  # A kill leaves no time to tidy up.
        with pytest.raises(KeyboardInterrupt):
            PinnedFile.find(url)
    assert [path.read_bytes() for path in cache.glob("*.unfinished")] == [DATA[:100]]
    assert PinnedFile.find(url).path().read_bytes() == DATA
    assert not list(cache.glob("*.unfinished"))


def test_a_hub_id_stands_for_its_one_model_at_a_fixed_commit(hub, cache):
    old = hub.add("me/lid", {"README.md": b"", "model.bin": DATA, "model_v1.bin": b"old"}, kind="model")
    file = PinnedFile.find("me/lid", [".bin"])
    hub.add("me/lid", {"a.bin": b"a", "b.bin": b"b"}, kind="model")
    shutil.rmtree(cache)
    assert file.path().read_bytes() == DATA
    assert PinnedFile.find(f"me/lid@{old}", [".bin"]).sha256 == file.sha256
    assert PinnedFile.find("hf://me/lid/b.bin", [".bin"]).sha256 == sha256(b"b")
    with pytest.raises(UserError, match=r"has a.bin, b.bin. Name the file, as hf://me/lid/FILE"):
        PinnedFile.find("me/lid", [".bin"])
    with pytest.raises(UserError, match="The Hub has no model me/other"):
        PinnedFile.find("me/other", [".bin"])
    with pytest.raises(UserError, match=r"there is no file .*/models/lid.bin"):
        PinnedFile.find("models/lid.bin", [".bin"])


def test_a_small_local_file_travels_with_the_job_and_a_large_one_must_be_shared(tmp_path, monkeypatch):
    (path := tmp_path / "list.txt").write_bytes(DATA)
    small = pickle.dumps(PinnedFile.find(str(path)))
    monkeypatch.setattr(pinned_file, "MOST_BYTES_SENT", len(DATA) - 1)
    large = PinnedFile.find(str(path))
    assert large.path() == path
    path.write_bytes(DATA.upper())
    with pytest.raises(UserError, match="is not the file that the driver read"):
        large.path()
    path.unlink()
    with pytest.raises(UserError, match=r"does not\. Put it in object storage"):
        large.path()
    assert pickle.loads(small).path().read_bytes() == DATA


@pytest.mark.parametrize("name", ["m.bin", "m.ftz"])
def test_a_fasttext_model_scores_as_the_library_does_and_a_truncated_one_is_refused(tmp_path, name):
    path = train(tmp_path / name, [("yes", "good fine day"), ("no", "bad poor night")] * 20)
    model = FastTextModel.find(str(path))
    assert sorted(model.labels) == ["no", "yes"]
    _, expected = fasttext.load_model(str(path)).predict("bad good poor", k=2)
    assert model.load()(["bad\ngood poor"], -1) == [{"no": expected[0], "yes": expected[1]}]
    whole = path.read_bytes()
    for damaged in (b"", b"<html>" * 100, whole[:50], whole[:110], whole[: len(whole) // 2], whole[:-1]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="is not a whole fastText model"):
            FastTextModel.find(str(path))
