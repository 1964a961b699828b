import pytest

from dataset_core.sources import streams


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes small files span many chunks and splits, with all but their first rows beyond the schema's sample."""
    monkeypatch.setattr(streams, "CHUNK_BYTES", 64)
    monkeypatch.setattr(streams, "LEAST_SAMPLE_BYTES", 64)
    monkeypatch.setattr(streams, "RANGE_BYTES", 150)
