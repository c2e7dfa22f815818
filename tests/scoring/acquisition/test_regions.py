"""Region scores, against a per-region loop over plain passes."""

import collections

import pytest
import torch
from torch import nn

import dal3d
from dal3d import Prediction, Scores
from dal3d.data import Region
from dal3d.scoring import RegionIds, concatenate_scores
from tests.scoring.helpers import (
    FunctionModel,
    NamedDataset,
    assert_close,
    build_with_seed,
    compute_bald,
    make_segmenter,
    randn,
    score_pool,
)

PASSES = 4


def make_images(count=5):
    images = randn(count, 5, 6, 10) * 2
    return images.where(randn(count, 1, 6, 10, seed=2) > -1, -1)


def read_pixels(output, batch):
    return Prediction(logits=output, points=batch[:, 1:4].movedim(1, -1))


def score_regions(model, pool, **options):
    return score_pool(
        model, pool, **{"passes": PASSES, "read": read_pixels, "region_size": 2.0} | options
    )


def group_cells(frame_ids, logits, points, mask):
    """Return the BALD scores and classes of each 2 m region's cells, by id, in sorted order."""
    groups = collections.defaultdict(list)
    for frame, frame_id in enumerate(frame_ids):
        passes = logits[frame].flatten(2)[:, None]
        scores, classes = compute_bald(passes)[0], passes.softmax(2).mean(0).argmax(1)[0]
        cells = (points[frame].flatten(0, -2)[:, :2] / 2).floor().int().tolist()
        for cell in mask[frame].flatten().nonzero()[:, 0].tolist():
            groups[frame, *cells[cell], frame_id].append((scores[cell], classes[cell]))
    return {
        Region(frame_id, (x, y), 2).id: tuple(map(torch.stack, zip(*cells, strict=True)))
        for (_, x, y, frame_id), cells in sorted(groups.items())
    }


def group_pixels(model, images, frame_ids):
    logits = dal3d.mc_predict(model, images, PASSES).transpose(0, 1)
    return group_cells(frame_ids, logits, images[:, 1:4].movedim(1, -1), (images != -1).any(1))


def assert_matches_groups(scores, groups):
    assert scores.ids == list(groups)
    assert_close(scores.values, torch.stack([cells.sum() for cells, _ in groups.values()]))
    histograms = [classes.bincount(minlength=3).tolist() for _, classes in groups.values()]
    assert scores.histogram.tolist() == histograms
    assert scores.point_counts.tolist() == list(map(sum, histograms))


def assert_equal_regions(actual, expected):
    assert actual.ids == expected.ids
    assert actual.frames.ids == expected.frames.ids
    assert actual.to_columns().keys() == expected.to_columns().keys()
    for name, column in expected.to_columns().items():
        assert_close(actual.to_columns()[name], column, 1e-3 if name == "embedding" else 2e-5)


@pytest.mark.parametrize(
    ("plan", "head", "reuse"),
    [
        ("linear head", None, True),
        ("tape", lambda: nn.Sequential(nn.Conv2d(8, 3, 1), nn.ELU()), True),
        ("plain passes", None, False),
    ],
)
def test_range_image_regions_match_loop(plan, head, reuse):
    model, images = make_segmenter(head=head), make_images()
    pool = NamedDataset(images)
    scores = score_regions(model, pool, reuse=reuse, times=range(5))
    assert scores.plan.startswith(plan)
    assert_matches_groups(scores, group_pixels(model, images, pool.ids))
    frames = score_pool(model, pool, passes=PASSES)
    assert_close(scores.frames.values, frames.values)
    assert scores.frames.times.tolist() == [0, 1, 2, 3, 4]
    assert_equal_regions(score_regions(model, pool, reuse=reuse, batch_size=1), scores)


@pytest.mark.parametrize("reuse", [True, False])
def test_region_embedding_is_mean_of_its_cells(reuse):
    model, images = make_segmenter(), make_images(2)
    scores = score_regions(model, images, reuse=reuse)
    region = scores.get_region(scores.ids[-1])
    assert region.frame_id == 1
    inside = region.contains(images[1, 1:4].flatten(1).T) & (images[1] != -1).any(0).flatten()
    expected = model[:2](images)[1].flatten(1)[:, inside].mean(1)
    assert scores.embedding.dtype == torch.float16
    assert_close(scores.embedding[-1], expected, 1e-3)
    assert score_regions(model, images, embedding=False).embedding is None


def test_coarse_wide_features_give_narrow_embedding():
    layers = [nn.Conv2d(5, 40, 2, 2), nn.Dropout2d(0.3), nn.ConvTranspose2d(40, 3, 2, 2)]
    scores = score_regions(
        FunctionModel(lambda n, x: n.all(x), all=nn.Sequential(*layers)), make_images()
    )
    assert scores.embedding.shape == (len(scores), 16)
    assert len(scores.embedding.unique(dim=0)) > len(scores) // 2


def test_point_model_regions_match_loop():
    model = build_with_seed(
        lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 3))
    )
    scans = [randn(count, 4, seed=count) * 3 for count in (30, 0, 17)]
    frame = torch.repeat_interleave(torch.tensor([30, 0, 17]))
    batch = {"coord": torch.cat(scans), "offset": torch.tensor([30, 30, 47])}
    scores = score_regions(
        model,
        [batch],
        call=lambda model, batch: model(batch["coord"]),
        read=lambda output, batch: Prediction(logits=output, frame=frame, points=batch["coord"]),
    )
    logits = [dal3d.mc_predict(model, scan[None], PASSES)[:, 0].mT for scan in scans]
    masks = [torch.ones(len(scan), dtype=torch.bool) for scan in scans]
    assert_matches_groups(scores, group_cells(range(3), logits, scans, masks))
    assert scores.frames.ids == [0, 1, 2]


def compute_class_mean(cells, classes):
    return torch.stack([cells[classes == index].mean() for index in classes.unique()]).mean()


@pytest.mark.parametrize(
    ("aggregate", "reference"),
    [
        ("mean", lambda cells, _: cells.mean()),
        ("max", lambda cells, _: cells.max()),
        ("class_mean", compute_class_mean),
        (torch.median, lambda cells, _: cells.median()),
    ],
)
def test_region_aggregates_apply_class_weights(aggregate, reference):
    model, images, weights = make_segmenter(), make_images(2), torch.tensor([1, 0.5, 3])
    scores = score_regions(model, images, aggregate=aggregate, class_weights=weights)
    groups = group_pixels(model, images, range(2)).values()
    assert_close(scores.values, torch.stack([reference(s * weights[c], c) for s, c in groups]))


def test_user_defined_regions_are_scored():
    model, images = make_segmenter(), make_images(2)
    indices = torch.tensor([-1] * 2 + [40] * 3 + [7] * 5).expand(2, 6, 10)
    scores = score_regions(
        model,
        images,
        read=lambda output, _: Prediction(logits=output, regions=indices),
        region_size=None,
        scans=lambda _: [torch.tensor([7, 7, 40, 3]), torch.tensor([40, 40, 40, 7])],
        maps=True,
    )
    assert scores.ids == ["0@region:7", "0@region:40", "1@region:7", "1@region:40"]
    assert_close(scores.values[3], scores.frames.maps[1][:, 2:5].sum())
    assert scores.point_counts.tolist() == [2, 1, 1, 3]
    assert scores.embedding.shape == (4, 8)
    assert scores.get_region("1@region:7").bounds is None


def test_point_counts_come_from_scans_before_preprocess():
    scans = randn(3, 200, 5) * 2
    scores = score_regions(
        make_segmenter(),
        scans,
        preprocess=lambda batch: batch[:, :60].roll(1, 2).mT.unflatten(2, (6, 10)),
        scans=lambda batch: batch,
    )
    regions = list(map(scores.get_region, scores.ids))
    assert scores.point_counts.tolist() == [r.contains(scans[r.frame_id]).sum() for r in regions]
    assert scores.histogram.sum() == 3 * 60


def test_failed_frames_have_no_regions():
    model, images = make_segmenter(), make_images()
    expected = score_regions(model, NamedDataset(images)).take_frames([0, 2, 4])
    images[1, 0, 0, 0] = torch.nan
    scores = score_regions(model, NamedDataset(images, broken=[3]), on_error="skip")
    assert sorted(scores.failed) == ["08/000001", "08/000003"]
    assert_equal_regions(scores, expected)


def test_regions_resume_and_rescore_changed_frames(tmp_path):
    model, images = make_segmenter(), make_images()
    with pytest.raises(dal3d.scoring.FrameError) as failure:
        score_regions(model, NamedDataset(images, broken=[3]), out=tmp_path, batch_size=1)
    assert len(failure.value.scores.frames) == 3
    for _ in range(2):
        images[1] = images[1].flip(0)
        scores = score_regions(model, NamedDataset(images), out=tmp_path)
        assert_equal_regions(scores, score_regions(model, NamedDataset(images)))
    assert_equal_regions(Scores.load(tmp_path / "scores.safetensors"), scores)
    with pytest.raises(ValueError, match=r"region_size: 2\.0 there, 4\.0 here"):
        score_regions(model, NamedDataset(images), out=tmp_path, region_size=4)


@pytest.mark.parametrize("suffix", [".safetensors", ".csv"])
def test_region_scores_round_trip(tmp_path, suffix):
    poses = torch.eye(4).repeat(5, 1, 1)
    poses[:, 0, 3] = torch.arange(5)
    pool = NamedDataset(make_images(), broken=[1])
    scores = score_regions(
        make_segmenter(), pool, drives=list("aabbb"), poses=poses, on_error="skip"
    )
    scores.save(path := tmp_path / f"scores{suffix}")
    loaded = Scores.load(path)
    assert loaded.ids == scores.ids
    assert loaded.values.equal(scores.values)
    assert loaded.point_counts.equal(scores.point_counts)
    assert loaded.frames.drives == list("abbb")
    assert loaded.frames.poses.equal(scores.frames.poses)


def test_concatenated_regions_list_each_frame_once():
    scores = score_regions(make_segmenter(), NamedDataset(make_images()))
    rows = torch.randperm(len(scores), generator=torch.Generator().manual_seed(0))
    joined = concatenate_scores([scores.take(part) for part in rows.split(30)])
    assert_equal_regions(joined, scores.take(rows))
    unknown = ["08/000000", "08/000000@2m:99:0", "08/000000@1m:0:0", "other@2m:0:0", 3]
    assert joined.regions.find_rows([*scores.ids, *unknown]).tolist() == [
        *rows.argsort(),
        *[-1] * 5,
    ]
    with pytest.raises(ValueError, match="one region size"):
        concatenate_scores([scores, scores.frames])


def test_region_ids_behave_as_sequence():
    ids = RegionIds(["a", 3], [0, 1, 1], [[0, -1], [5, 2], [5, 3]], 0.5)
    assert list(ids) == ["a@0.5m:0:-1", "3@0.5m:5:2", "3@0.5m:5:3"]
    assert (ids[-1], ids[1:2], ids.index("3@0.5m:5:2")) == ("3@0.5m:5:3", ["3@0.5m:5:2"], 1)
    assert "a@0.5m:5:2" not in ids
    assert Scores(ids, torch.zeros(3)).get_region(ids[1]) == Region(3, (5, 2), 0.5)


def test_histogram_widens_for_large_regions():
    images = torch.full((2, 5, 128, 300), 0.5)
    images[0, 1] = torch.arange(300)
    scores = score_regions(make_segmenter(), images, batch_size=1, passes=2, empty=None)
    assert scores.histogram[-1].sum() == 128 * 300


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region_size": 0}, "region_size must be a number"),
        ({"read": None}, "region_size needs each cell's coordinates"),
        ({"read": lambda out, x: Prediction(logits=out, points=x[:, 1:4])}, "movedim"),
        (
            {"read": lambda out, x: Prediction(logits=out, regions=x[:, 0].int())},
            "omit region_size",
        ),
        (
            {"read": lambda out, x: Prediction(logits=out, regions=x[:, 0]), "region_size": None},
            "regions must be integers",
        ),
        ({"scans": lambda batch: batch}, "scans must return the points"),
    ],
)
def test_invalid_region_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        score_regions(make_segmenter(), make_images(), **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_regions_equal_cpu_regions():
    model, images = make_segmenter(), make_images()
    options = {"scans": lambda batch: batch[:, 1:3].flatten(2).mT}
    expected = score_regions(model, images, **options)
    scores = score_regions(model.cuda(), images, **options)
    assert scores.ids == expected.ids
    assert scores.point_counts.equal(expected.point_counts)
    assert_close(scores.values, expected.values, 1e-3)
