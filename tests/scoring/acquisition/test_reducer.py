"""Scores and statistics of segmentation and detection models, for every cell layout."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dal3d import mc_predict, ops
from dal3d.scoring import Prediction
from tests.scoring.helpers import (
    FrameCounter,
    FunctionModel,
    NamedDataset,
    assert_close,
    build_with_seed,
    compute_bald,
    make_classifier,
    make_segmenter,
    randn,
    score_pool,
    sum_cells,
)


@pytest.mark.parametrize("dropout", [nn.Dropout2d(0.3), nn.Dropout(0.3)])
def test_empty_range_pixels_ignored(dropout, device):
    model, pool = make_segmenter(dropout).to(device), randn(3, 5, 6, 10)
    pool[0, :, :2], pool[2] = -1, -1
    pool[1, 0] = -1
    valid = (pool != -1).any(1)
    passes = mc_predict(model, pool).cpu()
    cells = compute_bald(passes) * valid
    scores = score_pool(model, pool, aggregate="mean", maps=True, batch_size=2)
    assert_close(scores.values, sum_cells(cells) / sum_cells(valid).clamp(min=1))
    assert_close(torch.stack(scores.maps), cells)
    classes = F.one_hot(passes.softmax(2).mean(0).argmax(1), 3) * valid[..., None]
    assert scores.histogram.tolist() == classes.sum((1, 2)).tolist()
    assert_close(score_pool(model, pool, empty=None).values, sum_cells(compute_bald(passes)))


def test_batch_mask_keeps_linear_head_plan():
    model, images, masks = make_segmenter(), randn(3, 5, 6, 10), (randn(3, 1, 6, 10) > 0).float()
    scores = score_pool(
        model,
        torch.utils.data.TensorDataset(images, masks),
        read=lambda output, batch: Prediction(logits=output, mask=batch[1] > 0),
    )
    assert scores.plan == "linear head"
    assert_close(scores.values, sum_cells(compute_bald(mc_predict(model, images)) * masks[:, 0]))


def test_class_weights_scale_cell_scores(device):
    model, pool, weights = (
        make_segmenter().to(device),
        randn(3, 5, 6, 10),
        torch.tensor([0, 1, 5.0]),
    )
    passes = mc_predict(model, pool).cpu()
    expected = (compute_bald(passes) * weights[passes.softmax(2).mean(0).argmax(1)]).mean((1, 2))
    assert_close(score_pool(model, pool, aggregate="mean", class_weights=weights).values, expected)


def test_embedding_option_selects_layer(device):
    model, pool = make_segmenter().to(device), randn(3, 5, 6, 10)
    with torch.no_grad():
        convolved = model[0](pool.to(device))
    assert_close(score_pool(model, pool).embedding, convolved.relu().mean((2, 3)))
    assert_close(score_pool(model, pool, embedding="0").embedding, convolved.mean((2, 3)))
    sampled = mc_predict(model, pool).mean((0, 3, 4))
    assert_close(score_pool(model, pool, embedding="3").embedding, sampled)
    assert score_pool(model, pool, embedding=False).embedding is None
    without_dropout = make_segmenter(nn.Identity()).to(device)
    assert_close(
        score_pool(without_dropout, pool, "entropy").embedding, convolved.relu().mean((2, 3))
    )


def test_wide_embedding_pooled_to_limit():
    model = nn.Sequential(nn.Dropout(), nn.Linear(3000, 2))
    pool = randn(2, 3000)
    assert_close(score_pool(model, pool).embedding, pool.view(2, 1000, 3).mean(2))


def make_point_model(forward):
    layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))
    return FunctionModel(forward, layers=layers)


def forward_padded(net, scans):
    points = nn.utils.rnn.pad_sequence(scans, batch_first=True)
    return {"logits": net.layers(points), "mask": points.any(-1)}


def forward_interleaved(net, scans):
    frame = torch.cat([torch.full((len(scan),), i) for i, scan in enumerate(scans)])
    order = torch.cat([torch.arange(len(scan)) for scan in scans]).argsort(stable=True)
    return {"logits": net.layers(torch.cat(scans)[order]), "frame": frame[order]}


def forward_split(net, scans):
    return list(net.layers(torch.cat(scans)).split([len(scan) for scan in scans]))


@pytest.mark.parametrize(
    ("forward", "plan"),
    [
        (lambda net, scans: net.layers(torch.cat(scans)), "linear head"),
        (forward_padded, "linear head"),
        (forward_interleaved, "linear head"),
        (forward_split, "tape"),
        (lambda net, scans: [{"logits": rows} for rows in forward_split(net, scans)], "tape"),
    ],
)
@pytest.mark.parametrize("aggregate", ops.AGGREGATES)
def test_point_layouts_match_per_scan_scores(forward, plan, aggregate, device):
    scans = [randn(length, 4, seed=length) for length in (5, 0, 9, 1, 0, 0, 7)]
    model = make_point_model(forward).to(device)
    # Rows that are split after the dropout have a mask each, and others share one.
    select_rows = (lambda rows: rows[0:]) if plan == "tape" else (lambda rows: rows)
    single_scan_model = make_point_model(lambda net, x: select_rows(net.layers(x[0]))).to(device)
    passes = [mc_predict(single_scan_model, [scan]).transpose(1, 2)[:, None] for scan in scans]
    scores = score_pool(model, NamedDataset(scans), aggregate=aggregate, batch_size=2, maps=True)
    assert scores.plan == plan
    assert_close(
        scores.values, torch.cat([ops.uncertainty(p, aggregate=aggregate) for p in passes])
    )
    assert scores.histogram.sum(1).tolist() == [len(scan) for scan in scans]
    for cells, frame in zip(scores.maps, passes, strict=True):
        assert_close(cells[: frame.shape[-1]], compute_bald(frame)[0])
    if forward is not forward_padded:
        assert_close(scores.embedding[2], model.layers[:2](scans[2].to(device)).mean(0).detach())


def test_offsets_assign_rows_to_frames():
    scans = [randn(5, 4), randn(3, 4)]
    model = make_point_model(lambda net, batch: net.layers(batch["feat"]))
    listed = make_point_model(lambda net, scans: net.layers(torch.cat(scans)))
    scores = score_pool(model, [{"feat": torch.cat(scans), "offset": torch.tensor([5, 8])}])
    assert_close(scores.values, score_pool(listed, [scans]).values)


def forward_two_stage(net, bev):
    """Select the 30 highest-scoring cells of `bev` as ROIs, and refine them with `net`."""
    features = net.backbone(bev)
    objectness = net.rpn(net.early(features)).flatten(1)
    top_indices = objectness.topk(30).indices
    pooled = features.flatten(2).transpose(1, 2).gather(1, top_indices[..., None].expand(-1, -1, 8))
    hidden = net.refine(pooled)
    centres = F.pad(torch.stack([top_indices // 10, top_indices % 10], -1), (0, 5))
    sizes = torch.tensor([0, 0, 0, 2, 2, 2, 3.1], device=bev.device)
    return {"logits": net.classify(hidden), "boxes": centres + sizes + 0.02 * net.regress(hidden)}


def make_detector(early_dropout_rate=0.0, forward=forward_two_stage):
    return FunctionModel(
        forward,
        backbone=FrameCounter(nn.Conv2d(3, 8, 3, padding=1)),
        early=nn.Dropout2d(early_dropout_rate),
        rpn=FrameCounter(nn.Conv2d(8, 1, 1)),
        refine=nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.5)),
        classify=nn.Linear(16, 3),
        regress=nn.Linear(16, 7),
    )


BEV = randn(5, 3, 10, 10)


def test_two_stage_detector_combines_bald_and_variance(device):
    model = make_detector().to(device)
    scores = score_pool(model, BEV, {"bald": 1, "total_variance": 0.5}, batch_size=2, maps=True)
    assert (model.backbone.frame_count, model.rpn.frame_count, scores.plan) == (5, 5, "tape")
    passes = mc_predict(model, BEV)
    cells = compute_bald(passes["logits"].transpose(2, 3))
    variance = passes["boxes"].cpu().double().var(0, correction=0).sum((1, 2))
    assert_close(torch.stack(scores.maps), cells)
    assert_close(scores.components["bald"], cells.sum(1))
    assert_close(scores.components["total_variance"], variance)
    deviations = cells.sum(1).std(correction=0), variance.std(correction=0)
    assert_close(scores.values, cells.sum(1) / deviations[0] + 0.5 * variance / deviations[1])
    assert_close(score_pool(model, BEV, "total_variance").values, variance)
    assert scores.embedding.shape == (5, 16)


def test_yaw_variance_invariant_to_wrapping():
    def read_wrapped_yaw(output, batch):
        boxes = output["boxes"].clone()
        boxes[..., 6] = (boxes[..., 6] + torch.pi) % (2 * torch.pi) - torch.pi
        return Prediction(boxes=boxes)

    scores = score_pool(make_detector(), BEV, "total_variance", read=read_wrapped_yaw)
    assert_close(scores.values, score_pool(make_detector(), BEV, "total_variance").values)


@pytest.mark.parametrize("rows", [False, True])
def test_confidence_aggregate_applies_nms(rows, device):
    def read(output, batch):
        if not rows:
            return Prediction(**output, class_axis=-1, background=0)
        return Prediction(**{k: list(v) for k, v in output.items()}, background=0)

    model = make_detector().to(device)
    scores = score_pool(model, BEV, aggregate="confidence", read=read)
    passes = mc_predict(model, BEV)
    cells = compute_bald(passes["logits"].transpose(2, 3))
    confidences = passes["logits"].softmax(-1).mean(0)[..., 1:].amax(-1).cpu()
    for frame, boxes in enumerate(passes["boxes"].mean(0).cpu()):
        confident = (confidences[frame] >= 0.3).nonzero()[:, 0]
        kept = confident[ops.nms(boxes[confident], confidences[frame, confident], 0.1)]
        assert 0 < scores.box_count[frame] == len(kept) < len(confident)
        assert_close(scores.values[frame], (cells * confidences)[frame, kept].sum())


def test_frame_without_rois_scores_zero():
    def read(output, batch):
        keep = batch[:, 0, 0, 0] > 0
        return [
            {k: v[i, : 30 * int(keep[i])] for k, v in output.items()} for i in range(len(batch))
        ]

    pool = BEV.clone()
    pool[:, 0, 0, 0] = torch.tensor([-1, -1, 1, -1, 1])
    scores = score_pool(
        make_detector(), pool, {"bald": 1, "total_variance": 1}, 5, "max", 2, read=read
    )
    assert (scores.values > 0).tolist() == (scores.box_count > 0).tolist() == [0, 0, 1, 0, 1]


def test_skipped_head_preserves_other_embeddings():
    def forward(net, scans):
        points = torch.cat(scans)
        return net.layers(points) if len(points) else points.new_zeros(0, 3)

    pool = [[randn(0, 4)], [randn(5, 4)]]
    scores = score_pool(make_point_model(forward), pool)
    assert (scores.values > 0).tolist() == scores.embedding.any(1).tolist() == [False, True]
    assert score_pool(make_point_model(forward), pool[:1], embedding=False).embedding is None


def forward_thresholded(net, bev):
    output = forward_two_stage(net, bev)
    return [logits[logits[:, 0] > 0] for logits in output["logits"]]


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize(
    "model", [make_detector(early_dropout_rate=0.3), make_detector(forward=forward_thresholded)]
)
def test_varying_rois_raise(model, reuse):
    with pytest.raises(ValueError, match=r"ROIs differ between passes.*outputs="):
        score_pool(model, BEV, reuse=reuse)


class Stage(nn.Module):
    """Pops the key `source` of a batch_dict, applies `layer` and stores the result as `target`."""

    def __init__(self, source, layer, target):
        super().__init__()
        self.source, self.layer, self.target = source, layer, target

    def forward(self, batch_dict):
        batch_dict[self.target] = self.layer(batch_dict.pop(self.source))
        return batch_dict


class AnchorHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_cls, self.conv_box = nn.Conv2d(8, 6, 1), nn.Conv2d(8, 14, 1)

    def forward(self, batch_dict):
        features = batch_dict["spatial_features_2d"]
        batch_dict["batch_cls_preds"] = self.conv_cls(features)
        batch_dict["batch_box_preds"] = self.conv_box(features)
        return batch_dict


class PCDetStyle(nn.Module):
    def __init__(self):
        super().__init__()
        self.scatter = Stage("points", FrameCounter(nn.Unflatten(0, (-1, 4, 6))), "pillars")
        layers = FunctionModel(
            lambda net, x: net.conv(x.movedim(-1, 1)), conv=nn.Conv2d(4, 8, 3, padding=1)
        )
        self.backbone_2d = Stage("pillars", layers, "spatial_features_2d")
        self.dense_head = AnchorHead()
        self.post_processed = 0

    def forward(self, batch_dict):
        for module in (self.scatter, self.backbone_2d, self.dense_head):
            batch_dict = module(batch_dict)
        self.post_processed += 1
        scores = batch_dict["batch_cls_preds"].sigmoid()
        return [{"pred_scores": frame[frame > 0.5].cpu().numpy()} for frame in scores], {}


class PCDetFrames(torch.utils.data.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"points": randn(24, 4, seed=index).numpy(), "frame_id": f"{index:06}"}

    @staticmethod
    def collate_batch(samples):
        import numpy as np

        return {
            "points": np.concatenate([sample["points"] for sample in samples]),
            "frame_id": np.array([sample["frame_id"] for sample in samples]),
            "batch_size": len(samples),
        }


def test_openpcdet_style_detector_matches_plain_passes(device):
    model, frames = build_with_seed(PCDetStyle).to(device), PCDetFrames()
    dropout, output = {"backbone_2d.layer": 0.2}, "dense_head.conv_cls"
    scores = score_pool(model, frames, kind="sigmoid", dropout=dropout, outputs=output)
    assert (scores.plan, model.post_processed) == ("linear head", 1)  # To check `outputs`.
    assert scores.ids == ["000000", "000001", "000002", "000003", "000004"]
    batch = frames.collate_batch([frames[index] for index in range(5)])
    passes = mc_predict(model, batch, dropout=dropout, outputs=output)
    assert list(batch) == ["points", "frame_id", "batch_size"]
    assert_close(scores.values, ops.uncertainty(passes, kind="sigmoid", aggregate="sum"))

    model.scatter.layer.frame_count = 0
    full_forward_scores = score_pool(
        model, frames, kind="sigmoid", dropout=dropout, read=lambda _, b: b["batch_cls_preds"]
    )
    assert full_forward_scores.plan.startswith("modules before dropout once")
    assert model.scatter.layer.frame_count == (5 + 4) * 24
    assert_close(full_forward_scores.values, scores.values)


def test_multiple_named_outputs_reach_read():
    def read(output, batch):
        logits, boxes = output["dense_head.conv_cls"], output["dense_head.conv_box"]
        return Prediction(
            logits=logits.unflatten(1, (2, 3)).transpose(1, 2),
            boxes=boxes.unflatten(1, (2, 7)).movedim(2, -1),
            angles=(),
        )

    model, frames = build_with_seed(PCDetStyle), PCDetFrames()
    options = {
        "dropout": {"backbone_2d.layer": 0.2},
        "outputs": ["dense_head.conv_cls", "dense_head.conv_box"],
    }
    scores = score_pool(
        model, frames, "total_variance", kind="sigmoid", variance_over="all", read=read, **options
    )
    passes = mc_predict(model, frames.collate_batch([frames[i] for i in range(5)]), **options)
    assert_close(scores.values, sum_cells(passes["dense_head.conv_box"].var(0, correction=0)))


def test_refinement_network_scores_one_box_per_sample():
    model = FunctionModel(lambda net, x: (net.a(x), net.a(x)[:, :3]), a=make_classifier())
    scores = score_pool(
        model,
        randn(5, 6),
        "total_variance",
        read=lambda output, _: Prediction(logits=output[0], boxes=output[1]),
    )
    assert_close(scores.values, mc_predict(model, randn(5, 6))[1].var(0, correction=0).sum(1))
    assert_close(
        score_pool(model, randn(5, 6)).values, compute_bald(mc_predict(model, randn(5, 6))[0])
    )
