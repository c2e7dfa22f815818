import pytest

from dal3d.data import open_dataset
from tests.cli.conftest import refused, run, scratch  # noqa: F401
from tests.learners.scenes import write_drive
from tests.loop.campaign.campaign_fixtures import start_campaign


@pytest.fixture
def data(tmp_path):
    """Five drives of four frames."""
    for drive in range(5):
        write_drive(tmp_path / "data", f"{drive:02}", 4)
    return tmp_path / "data"


@pytest.fixture
def truth(data):
    return open_dataset(data)


@pytest.fixture
def campaign(data, tmp_path):
    with start_campaign(tmp_path / "campaign", data, test_drives=["04"]) as campaign:
        yield campaign
