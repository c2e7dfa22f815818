import pytest

from dal3d.data import simulate
from dal3d.loop import model_cache
from tests.learners.objects import write_images


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """30 pool images and 30 test images, in three classes."""
    return write_images(tmp_path_factory.mktemp("images"), 30)


@pytest.fixture(scope="session")
def drives(tmp_path_factory):
    """Two simulated drives of four consecutive scans, with about 8,000 points each."""
    return simulate(tmp_path_factory.mktemp("drives"), drives=2, frames=4, width=128)


@pytest.fixture
def training_calls(monkeypatch):
    """Record the initial learner or model, and the frame ids, of each call of `train`."""
    calls, train = [], model_cache.train

    def record_training(start, frames, **options):
        calls.append((start, [frame.id for frame in frames]))
        return train(start, frames, **options)

    monkeypatch.setattr(model_cache, "train", record_training)
    return calls
