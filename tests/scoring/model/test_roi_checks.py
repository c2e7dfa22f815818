"""All passes must score the same ROIs."""

import pytest
import torch

from dal3d.scoring.model.roi_checks import is_close
from tests.scoring.helpers import (
    score_pool,
)
from tests.scoring.model.helpers import IMAGES, make_image_model

ROI_SELECTORS = {
    "topk": lambda s: s.topk(10).indices,
    "topk, sliced": lambda s: s.topk(100).indices[:, :10],
    "argsort, sliced": lambda s: s.argsort(1, descending=True)[:, :10],
    "sort, narrowed": lambda s: torch.sort(s)[1].narrow(1, 0, 10),
    "frame by frame": lambda s: torch.stack([row.argsort()[:10] for row in s]),
}


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("field", ["logits", "boxes"])
@pytest.mark.parametrize("select_rois", ROI_SELECTORS.values(), ids=ROI_SELECTORS)
def test_roi_selection_after_dropout_raises(select_rois, field, rows):
    def score_model(selects_after_dropout):
        def forward(net, x):
            clean = net.conv(x)
            dropped = net.drop(clean)
            best = select_rois(
                net.head(dropped if selects_after_dropout else clean)[:, 0].flatten(1)
            )
            rois = net.linear(dropped.flatten(2).mT.take_along_dim(best[..., None], 1))
            return {field: list(rois) if rows else rois}

        return score_pool(
            make_image_model(forward), IMAGES, "bald" if field == "logits" else "total_variance"
        )

    assert score_model(False).values.min() > 0
    with pytest.raises(ValueError, match="ROIs differ between passes"):
        score_model(True)


def test_is_close_compares_integers_exactly():
    assert not is_close(torch.tensor([70000]), torch.tensor([70005]))
