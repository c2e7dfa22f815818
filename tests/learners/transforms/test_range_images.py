from dataclasses import replace

import pytest
import torch

from dal3d.learners.transforms import AUGMENTATIONS, augment_range_images, project_scans
from tests.learners.scenes import SENSOR, WIDTH


def project_frames(frames, device="cpu", sensor=SENSOR):
    projection = project_scans([frame.points.to(device) for frame in frames], sensor, WIDTH)
    labels = projection.to_image([frame.point_labels for frame in frames], -1)
    return projection.image, labels, projection.to_image([f.point_instances for f in frames])


def augment(batch, name, **options):
    generator = torch.Generator(batch[0].device).manual_seed(0)
    return augment_range_images(*batch, augmentations=[name], generator=generator, **options)


@pytest.mark.parametrize("azimuth_range", [None, (-90, 90)])
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation_keeps_geometry_and_labels_consistent(name, azimuth_range, frames, device):
    sensor = replace(SENSOR, azimuth_range=azimuth_range and (-88, 92))
    batch = project_frames([*frames] * 4, device, sensor)
    before = batch[0].clone()
    images, labels = augment(batch, name, revolutions=0.5 if azimuth_range else 1)
    assert torch.equal(batch[0], before)
    assert 0 < (images != before).flatten(1).any(1).sum() < 26
    filled = images[:, 0] > 0
    scans = [image[1:, mask].T.contiguous() for image, mask in zip(images, filled, strict=True)]
    torch.testing.assert_close(project_scans(scans, sensor, WIDTH).image, images, atol=1e-4, rtol=0)
    assert torch.equal(labels >= 0, filled)
    # In these scenes, only cars are 5 m away.
    is_near = filled & ((images[:, 1].hypot(images[:, 2]) - 5).abs() < 0.2) & (images[:, 3] > -1.6)
    assert (labels[is_near] == frames.class_names.index("car")).all()


def test_cut_paste_respects_occlusion(frames):
    images, labels, instances = project_frames([*frames] * 4)
    is_near = (images[::2, :1] > 0).expand(-1, 4, -1, -1)
    images[::2, :4][is_near] /= 10
    instances[::2] = 0
    pasted, _ = augment((images, labels, instances), "cut_paste")
    assert ((pasted[::2, 0] > 0) & ~is_near[:, 0]).any()
    assert torch.equal(pasted[::2, :4][is_near], images[::2, :4][is_near])


def test_cut_paste_skips_unlabelled_objects(frames):
    images, labels, instances = project_frames([*frames] * 4)
    pasted, _ = augment((images, labels.where(instances == 0, -1), instances), "cut_paste")
    assert torch.equal(pasted, images)


def test_project_scans_matches_sensor(frames, device):
    sensor = replace(SENSOR, position=(1, 0, 0.5), intensity_scale=2)
    scans = [frame.points.to(device) for frame in frames[:2]]
    expected = [sensor.project(sensor.normalize(scan), WIDTH).image for scan in scans]
    assert torch.equal(project_scans(scans, sensor, WIDTH).image, torch.stack(expected))


def test_augment_range_images_rejects_invalid_arguments(frames):
    images, labels, _ = project_frames(frames[:2])
    with pytest.raises(ValueError, match=r"images must be \[B, 5, H, W\], got \[5, 16, 64\]"):
        augment_range_images(images[0], labels)
    with pytest.raises(ValueError, match=r"labels must be \[2, 16, 64\], got \[1, 16, 64\]"):
        augment_range_images(images, labels[:1])
    with pytest.raises(ValueError, match="did you mean 'cut_paste'"):
        augment_range_images(images, labels, augmentations=["cutpaste"])
