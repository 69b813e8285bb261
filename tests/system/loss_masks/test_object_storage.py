"""Loss masks on S3."""

import pytest

import prep
from tests.prep.loss_masks.test_formats import DOCUMENTS
from tests.support.jobs import job_arguments, prepare, shardmill
from tests.support.loss_masks import TOKENS, as_chat, as_stored, stored_documents


@pytest.mark.parametrize("name", ["olmo", "parquet"])
def test_they_are_written_loaded_and_remixed(talks, tmp_path, s3, name):
    uri, expected = s3.new_folder(), [as_stored(each, name) for each in DOCUMENTS]
    assert shardmill(*job_arguments(talks, uri, *as_chat(), TOKENS, f"output.format={name}")).code == 0
    loss_mask = [is_trained for document in expected for _, is_trained in document]
    assert prep.open(uri).loss_mask()[5:].tolist() == loss_mask[5:]
    assert stored_documents(prepare(uri, tmp_path, "output.format=trl")) == expected
