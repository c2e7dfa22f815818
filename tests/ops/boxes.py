"""Box generators and helpers for the tests of box operators."""

import math

import torch

SIZES = (0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129)
UTM = (456_789.123, 5_432_109.876, 115.3)


def make_boxes(count, spread=10.0):
    centre = (torch.rand(count, 3) * 2 - 1) * torch.tensor([spread, spread, 1])
    yaw = (torch.rand(count, 1) * 2 - 1) * math.pi
    return torch.cat([centre, torch.rand(count, 3) * torch.tensor([5, 2, 2]) + 0.3, yaw], 1)


def make_empty_boxes():
    """Return a box at the origin for each way in which a box can be invalid."""
    faults = [
        (c, invalid_value) for c in range(7) for invalid_value in (math.nan, math.inf, -math.inf)
    ]
    faults += [(c, invalid_value) for c in (3, 4, 5) for invalid_value in (0, -1)]
    boxes = torch.tensor([0.0, 0, 0, 4, 2, 2, 0]).repeat(len(faults), 1)
    for box, (column, invalid_value) in zip(boxes, faults, strict=True):
        box[column] = invalid_value
    return boxes


def translate_rows(table, offset):
    """Return the boxes or points of `table` in float64, translated by `offset`."""
    table = table.to(torch.float64, copy=True)
    table[:, :3] += table.new_tensor(offset)
    return table


def run_single_threaded(request, function):
    """Undo the `backend` fixture, and call `function` on one thread of the default back end."""
    request.getfixturevalue("monkeypatch").undo()
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return function()
    finally:
        torch.set_num_threads(thread_count)
