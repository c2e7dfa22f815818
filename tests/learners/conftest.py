import pytest

from dal3d.data import open_dataset
from dal3d.learners import train
from tests.learners.scenes import make_tiny_learner, write_drive


@pytest.fixture(scope="session")
def frames(tmp_path_factory):
    return open_dataset(write_drive(tmp_path_factory.mktemp("drives"), "00", 8))


@pytest.fixture(scope="session")
def model(frames):
    return train(make_tiny_learner("squeezesegv2"), frames, device="cpu", progress=False)
