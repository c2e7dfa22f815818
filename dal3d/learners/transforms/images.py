"""Augmentation of small images, such as frustum crops."""

import torch
from torch import Tensor


def crop_randomly(
    images: Tensor, padding: int, flip: bool = True, generator: torch.Generator | None = None
) -> Tensor:
    """Crop each of `images` [B, H, W, C] at random to [H - `padding`, W - `padding`, C].

    With `flip`, about half of the crops are mirrored. `generator` is on the device of `images`.
    """
    if images.ndim != 4 or not 0 <= padding < min(images.shape[1:3]):
        raise ValueError(
            f"images must be [B, H, W, C] with H and W above padding={padding} >= 0, "
            f"got {list(images.shape)}"
        )
    count, height, width, channel_count = images.shape
    device = images.device
    top, left = torch.randint(padding + 1, (2, count, 1), generator=generator, device=device)
    first_rows = torch.arange(count, device=device)[:, None] * height + top
    rows = first_rows + torch.arange(height - padding, device=device)
    columns = left + torch.arange(width - padding, device=device)
    if flip:
        is_mirrored = torch.rand(count, 1, generator=generator, device=device) < 0.5
        columns = torch.where(is_mirrored, width - 1 - columns, columns)
    # Indexing whole rows, then within them, is several times as fast as indexing both at once.
    offsets = columns[..., None] * channel_count + torch.arange(channel_count, device=device)
    strips = images.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, -1)
    crops = strips.gather(2, offsets.flatten(1)[:, None].expand(*rows.shape, -1))
    return crops.view(*rows.shape, -1, channel_count)
