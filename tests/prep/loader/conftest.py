import pytest

from tests.support.traced import write_corpus


@pytest.fixture(scope="session")
def traced(tmp_path_factory):
    """A folder of input, and the origin of each of its texts."""
    folder = tmp_path_factory.mktemp("traced")
    return folder, write_corpus(folder)


@pytest.fixture
def small_groups(monkeypatch):
    """Give small files many row groups, as large ones have."""
    monkeypatch.setattr("prep.output.index.ROWS_IN_A_GROUP", 4)
    monkeypatch.setattr("prep.formats.parquet.TOKENS_IN_A_ROW_GROUP", 500)
