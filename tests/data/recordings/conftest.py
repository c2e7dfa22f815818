import pytest


@pytest.fixture(autouse=True)
def cache_new_files(monkeypatch):
    """Cache files that a test has just written, as if they were old."""
    monkeypatch.setattr("dal3d.data.file_cache._CLOCK_TICK_NS", 0)
