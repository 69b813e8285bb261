import pytest

from prep.shape import best_fit, dedup, exchange, mixture, packed_rows, shuffle


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """Tasks of a few documents, so that tiny inputs take the paths of huge ones. They decide no bytes."""
    monkeypatch.setattr(shuffle, "TOKENS_IN_A_WINDOW", 400)
    monkeypatch.setattr(shuffle, "TOKENS_IN_A_BUCKET", 150)
    monkeypatch.setattr(exchange, "MOST_PARTITIONS_IN_A_FILE", 3)
    monkeypatch.setattr(exchange, "BYTES_IN_A_TASK", 6000)
    monkeypatch.setattr(exchange, "BYTES_AT_ONCE", 9000)
    monkeypatch.setattr(dedup, "KEYS_IN_A_TASK", 9)
    monkeypatch.setattr(mixture, "TOKENS_IN_A_WINDOW", 150)
    monkeypatch.setattr(mixture, "TOKENS_IN_A_PART", 90)
    monkeypatch.setattr(best_fit, "TOKENS_IN_A_TASK", 500)
    monkeypatch.setattr(packed_rows, "BYTES_IN_A_PART", 200)
    monkeypatch.setattr(best_fit, "SPANS_IN_A_COUNT", 2)
