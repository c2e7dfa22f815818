import math

import pytest

from dal3d.metrics import box_mse


def test_box_mse_averages_all_elements():
    assert box_mse([[0, 0], [1, 1]], [[1, 0], [1, 4]]) == 2.5


def test_box_mse_wraps_angles():
    assert box_mse([[3.13]], [[-3.13]], angles=[0]) == pytest.approx((math.tau - 6.26) ** 2)


def test_box_mse_rejects_shape_mismatch():
    with pytest.raises(ValueError, match=r"\[2, 1\] and \[1, 1\]"):
        box_mse([[0], [1]], [[0]])
