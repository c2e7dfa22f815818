import torch

from dal3d.learners.transforms import crop_randomly


def test_crop_randomly_covers_all_shifts_and_flips(device):
    images = torch.arange(200 * 9, device=device).view(200, 3, 3, 1).repeat(1, 1, 1, 2)
    images[..., 1] *= -1
    crops = crop_randomly(images, 1, True, torch.Generator(device).manual_seed(0))
    assert torch.equal(crops[..., 0], -crops[..., 1])
    offsets = set(map(tuple, (crops - images[:, :1, :1])[..., 0].flatten(1).tolist()))
    corners = (0, 1, 3, 4)
    assert offsets == {(c, c + 1, c + 3, c + 4) for c in corners} | {
        (c + 1, c, c + 4, c + 3) for c in corners
    }
