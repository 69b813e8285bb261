"""The loader's loss masks, against the files as they are read without it."""

import pickle
import shutil

import numpy as np
import pytest

import prep
from tests.prep.loss_masks.test_formats import BEST_FIT, HEAD
from tests.support.jobs import prepare
from tests.support.loss_masks import FORMATS, stored_documents


@pytest.mark.parametrize(
    "settings", [*((name, *HEAD) for name in FORMATS), ("parquet", *BEST_FIT), ("trl", *BEST_FIT)]
)
def test_the_loss_mask_lies_beside_tokens_and_documents(mixed, settings):
    written = mixed(*settings)
    output = pickle.loads(pickle.dumps(prep.open(written.folder)))
    assert output.has_loss_masks
    for split in output.splits:
        expected = stored_documents(written, split)
        pairs = zip(output.documents(split), output.document_loss_masks(split), strict=True)
        assert [tuple(zip(*each, strict=True)) for each in pairs] == expected
        tokens, loss_mask = np.asarray(output.tokens(split)), output.loss_mask(split)
        assert tokens[loss_mask[:]].tolist() == [
            id_ for each in expected for id_, is_trained in each if is_trained
        ]
        assert loss_mask[7::5].tolist() == [loss_mask[at] for at in range(7, len(loss_mask), 5)]


def test_plain_text_is_all_trained_but_for_its_padding(texts, tmp_path):
    flat = prep.open(prepare(texts, tmp_path / "raw", "output.shard_tokens=500").folder)
    padded = prep.open(prepare(texts, tmp_path / "padded", "output.format=parquet", *BEST_FIT).folder)
    assert not flat.has_loss_masks
    assert flat.loss_mask()[:].tolist() == [True] * len(flat.tokens())
    assert padded.loss_mask()[:].sum() == len(flat.tokens()) < len(padded.tokens())


def test_a_short_file_of_loss_masks_is_named(chat, tmp_path):
    folder = shutil.copytree(chat("olmo", *HEAD).folder, tmp_path / "copy")
    (folder / "labels_mask_part_0000.npy").write_bytes(b"\1")
    with pytest.raises(prep.UserError, match=r"labels_mask_part_0000\.npy has 1 bytes"):
        prep.open(folder).loss_mask()[:]
