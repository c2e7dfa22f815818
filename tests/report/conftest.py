import pytest
from matplotlib.figure import Figure


@pytest.fixture(autouse=True)
def _raise_unexpected_errors(monkeypatch):
    """Make a bug in a section fail the test, instead of omitting the section."""
    monkeypatch.setenv("DAL3D_TRACEBACK", "1")


@pytest.fixture
def ax():
    return Figure().add_subplot()
