import pytest

from dal3d.scoring.model.wrapper import ModelWrapper


@pytest.fixture
def forward_calls(monkeypatch):
    """Return a list that gets an item for each run of a model's Python code."""
    calls, call_model = [], ModelWrapper.__call__

    def record_call(wrapper, batch):
        calls.append(None)
        return call_model(wrapper, batch)

    monkeypatch.setattr(ModelWrapper, "__call__", record_call)
    return calls
