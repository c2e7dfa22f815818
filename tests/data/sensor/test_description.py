import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from dal3d.data import SENSORS, Sensor, SensorMismatchError, open_dataset, read_points
from tests.data.data_fixtures import make_scan, write_file

KITTI = SENSORS["kitti"]


@pytest.mark.parametrize("sensor", [*SENSORS.values(), Sensor("mine", 40, 7, -16, None)])
def test_sensor_accepts_matching_scan(sensor):
    fov = sensor.fov_down, sensor.fov_up
    points = torch.from_numpy(make_scan(fov=fov, intensity=sensor.intensity_scale or 0))
    sensor.check(points)
    before = points.clone()
    scaled = sensor.normalize(points)
    assert scaled[:, 3].max() == pytest.approx(1 if sensor.intensity_scale else 0, abs=0.01)
    assert torch.equal(scaled[:, :3], before[:, :3])
    assert torch.equal(points, before)


def test_preset_lookup_normalises_name():
    assert Sensor.preset(" VLP16 ") is SENSORS["vlp-16"]
    with pytest.raises(ValueError, match=r"one of kitti.*got 'livox'"):
        Sensor.preset("livox")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fov_down": 25}, "negative"),
        ({"fov_up": "3"}, "fov_up must be an int or a float"),
        ({"beams": 0}, "beams"),
        ({"intensity_scale": 0}, "intensity_scale"),
    ],
)
def test_sensor_rejects_invalid_fields(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        replace(KITTI, **overrides)


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (make_scan(intensity=255), "intensity reaches 25"),
        (make_scan(intensity=0), "no intensity"),
        (make_scan(fov=(-15, 15)), "field of view"),
        (make_scan()[:, [1, 2, 0, 3]], "z up"),
        (make_scan() * [1000, 1000, 1000, 1], "not in metres"),
        (make_scan() + [500, 0, 0, 0], "not centred"),  # noqa: RUF005
    ],
)
def test_mismatch_reports_cause(device, points, cause):
    with pytest.raises(SensorMismatchError, match=f"08/1 does not fit.*{cause}"):
        KITTI.check(torch.from_numpy(points).to(device), "08/1")


def test_mismatch_detects_normalised_intensity():
    with pytest.raises(SensorMismatchError, match=r"0 to 255.*'kitti'"):
        SENSORS["hdl-64e"].check(torch.from_numpy(make_scan()))


@pytest.mark.parametrize("value", [0, torch.nan])
def test_check_accepts_empty_scan(value):
    for count in (0, 1000):
        assert KITTI.check(torch.full((count, 4), float(value))) is None


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("nuscenes.pcd.bin", "nuscenes"),
        ("ouster-rellis.bin", "rellis"),
        ("ouster-rellis.ply", "os1-64"),
    ],
)
def test_real_scans_match_presets(sample_data, name, preset):
    points = read_points(sample_data / "formats" / name)
    SENSORS[preset].check(points)
    with pytest.raises(SensorMismatchError, match=f"closest preset is '{preset}'"):
        KITTI.check(points)


@pytest.mark.parametrize("name", ["semantic-kitti", "kitti-raw", "kitti-objects-only"])
def test_real_kitti_scans_match(sample_data, name):
    assert all(KITTI.check(frame.points) is None for frame in open_dataset(sample_data / name)[::3])


def test_docs_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "DATA/a.bin", make_scan(fov=(-10, 10)))
    write_file(tmp_path / "sweep.pcd.bin", np.pad(make_scan(), ((0, 0), (0, 1))))
    page = (Path(__file__).parents[3] / "docs/sensors.md").read_text("utf-8")
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, {})
    assert "estimated (16 rows from -10 to" in capsys.readouterr().out
