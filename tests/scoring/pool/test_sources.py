import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from tqdm import tqdm

from dal3d.scoring import Prediction
from dal3d.scoring.defaults import BatchFormat
from dal3d.scoring.pool.prefetch import LoadSeeder, Prefetcher
from dal3d.scoring.pool.sources import open_pool
from tests.scoring.helpers import (
    FunctionModel,
    NamedDataset,
    assert_close,
    make_classifier,
    randn,
    score_pool,
)

X = randn(10, 6)
LABELS = torch.arange(10)
PAIRS = data.TensorDataset(X, LABELS)


class SampleStream(data.IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


@pytest.fixture(scope="module")
def expected():
    return score_pool(make_classifier(), X).values


POOLS = {
    "array": X.numpy,
    "pairs": lambda: PAIRS,
    "arrays in a dataset": lambda: data.Subset(list(X.numpy()), range(10)),
    "loader": lambda: data.DataLoader(PAIRS, 3),
    "shuffling loader": lambda: data.DataLoader(PAIRS, 3, shuffle=True, drop_last=True),
    "loader of one rank": lambda: data.DataLoader(PAIRS, sampler=data.DistributedSampler(X, 3, 1)),
    "batch sampler": lambda: data.DataLoader(X, batch_sampler=[[9, 3, 1, 0], [8, 7, 6], [5, 4, 2]]),
    "loader with workers": lambda: data.DataLoader(
        PAIRS, 3, shuffle=True, num_workers=1, multiprocessing_context="fork"
    ),
    "loader of batches": lambda: data.DataLoader(X.split(4), batch_size=None),
    "streaming loader": lambda: data.DataLoader(SampleStream(), 4),
    "stream of frames": SampleStream,
    "list of batches": lambda: list(X.split(4)),
    "list of pairs": lambda: list(data.DataLoader(PAIRS, 3)),
    "generator": lambda: zip(X.split(4), LABELS.split(4), strict=True),
    "dicts": lambda: [{"input": x, "label": torch.zeros(len(x))} for x in X.split(4)],
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("prefetch", [True, False])
def test_pool_types_give_equal_scores(name, prefetch, expected, device):
    scores = score_pool(make_classifier().to(device), POOLS[name](), prefetch=prefetch)
    assert scores.ids == list(range(10))
    assert_close(scores.values, expected)


def test_ids_follow_subsets_and_samplers(expected):
    frames = NamedDataset(X)
    subset = score_pool(make_classifier(), data.Subset(frames, [7, 2]))
    assert subset.ids == ["08/000007", "08/000002"]
    assert_close(subset.values, expected[[7, 2]])
    sampler = data.SubsetRandomSampler([7, 2, 5])
    sampled = score_pool(
        make_classifier(), data.DataLoader(frames, 2, sampler=sampler, drop_last=True)
    )
    assert sampled.ids == ["08/000002", "08/000005", "08/000007"]
    assert_close(sampled.values, expected[[2, 5, 7]])
    concatenated = data.Subset(frames, [3]) + data.Subset(frames, [1])
    assert score_pool(make_classifier(), concatenated).ids == ["08/000003", "08/000001"]


def test_untraceable_shuffle_raises(expected):
    loader = data.DataLoader(PAIRS, 3, shuffle=True)
    for pool in (iter(loader), data.DataLoader(X.split(4), batch_size=None, shuffle=True)):
        with pytest.raises(ValueError, match="shuffles"):
            score_pool(make_classifier(), pool)
    assert_close(score_pool(make_classifier(), tqdm(loader, disable=True)).values, expected)


def test_wrong_batch_type_suggests_call():
    with pytest.raises(TypeError, match=r"keys \['image'\].*call="):
        score_pool(make_classifier(), [{"image": X}])


def test_ids_argument_names_frames():
    assert score_pool(make_classifier(), X[:2], ids=np.array(["a", "b"])).ids == ["a", "b"]
    with pytest.raises(ValueError, match="the pool has more frames"):
        score_pool(make_classifier(), [X], ids=["a"])


class TwoInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_classifier()

    def forward(self, left, right, label=None):
        assert label is None
        return self.net(torch.cat([left, right], 1))


def test_multi_input_model_receives_fields():
    model, (left, right) = TwoInputModel(), X.split(3, 1)
    expected = score_pool(model, X, call=lambda model, x: model(*x.split(3, 1))).values
    for pool in (
        data.TensorDataset(left, right, LABELS),
        [((left, right), LABELS)],
        [{"right": right, "left": left, "label": LABELS}],
    ):
        assert_close(score_pool(model, pool).values, expected)


def test_model_requiring_labels_raises():
    with pytest.raises(ValueError, match=r"requires \['target'\]"):
        score_pool(nn.MSELoss(), PAIRS)


@pytest.mark.parametrize("lengths", [(3, 5, 4, 4, 2), (3,), (4, 4, 3, 5)])
def test_ragged_scans_collate_to_lists(lengths):
    model = FunctionModel(
        lambda net, scans: net.points(torch.cat(scans)), points=make_classifier()[2:]
    )
    scans = [randn(length, 16, seed=i) for i, length in enumerate((*lengths, 7))]
    scores = score_pool(model, NamedDataset(scans), batch_size=2)
    assert_close(scores.values, score_pool(model, [[scan] for scan in scans]).values)


def test_prefetch_overlaps_compute():
    second_is_loading = threading.Event()

    def generate_batches():
        yield X
        second_is_loading.set()
        yield X

    def forward(net, x):
        assert second_is_loading.wait(10)
        return net.net(x)

    assert len(score_pool(FunctionModel(forward, net=make_classifier()), generate_batches())) == 20
    assert not any(thread.name.startswith("dal3d") for thread in threading.enumerate())


def test_prefetch_uses_one_thread_for_cpu_model():
    thread_count, thread_counts = torch.get_num_threads(), []

    def generate_batches():
        yield X
        thread_counts.append(torch.get_num_threads())

    torch.set_num_threads(2)
    try:
        score_pool(make_classifier(), generate_batches())
        with ThreadPoolExecutor(1) as new_thread:
            thread_counts += [
                torch.get_num_threads(),
                new_thread.submit(torch.get_num_threads).result(),
            ]
    finally:
        torch.set_num_threads(thread_count)
    assert thread_counts == [1, 2, 2]


def test_scan_directory_supplies_points_and_ids(tmp_path):
    from dal3d.data import open_dataset

    scans = [randn(length, 4).abs() / 4 for length in (50, 60)]
    for name, scan in zip("ab", scans, strict=True):
        scan.numpy().tofile(tmp_path / f"{name}.bin")
    model = FunctionModel(lambda net, scans: net.drop(torch.cat(scans)), drop=nn.Dropout())
    scores = score_pool(model, open_dataset(tmp_path))
    assert scores.ids == ["a.bin", "b.bin"]
    assert_close(scores.values, score_pool(model, [scans]).values)


def make_point_model():
    return make_classifier()[3:]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_batch_type_invariant_to_batch_size(batch_size):
    scans = [randn(20 + i, 16, seed=i) for i in range(4)]

    class ScanStream(data.IterableDataset):
        def __iter__(self):
            return iter(scans)

    model = FunctionModel(
        lambda net, scans: net.points(torch.cat(scans)), points=make_point_model()
    )
    expected = score_pool(model, [scans]).values
    for pool in (NamedDataset(scans), ScanStream()):
        assert_close(score_pool(model, pool, batch_size=batch_size).values, expected)


def test_tensor_only_model_receives_stacked_single_scans():
    scans = [randn(20 + i, 16, seed=i) for i in range(3)]
    model = make_point_model()
    expected = score_pool(model, [scan[None] for scan in scans])
    assert_close(score_pool(model, NamedDataset(scans), batch_size=1).values, expected.values)
    assert expected.embedding.shape == (3, 16)


def test_scan_list_raises():
    scans = [randn(rows, 6) for rows in (500, 600, 700)]
    for pool in (scans, [scan.numpy() for scan in scans], [(scan, 0) for scan in scans]):
        with pytest.raises(ValueError, match="Wrap it in a Dataset"):
            score_pool(make_classifier(), pool)
    rows = randn(1000, 6)
    for pool in (rows.split(300), rows.tensor_split(3), iter(rows.split([200, 500, 300]))):
        assert len(score_pool(make_classifier(), pool, passes=2, batch_size=1)) == 1000
    assert len(score_pool(make_classifier(), X.split([2, 5, 3]))) == 10


def test_batch_index_determines_frame_count():
    model = FunctionModel(lambda net, batch: net.points(batch["feat"]), points=make_point_model())
    batch = {"feat": randn(50, 16), "batch": torch.arange(50) // 25}
    scores = score_pool(model, [batch], read=lambda y, b: Prediction(logits=y, frame=b["batch"]))
    assert scores.ids == [0, 1]


def test_possible_label_field_requires_call():
    class SupervisedModel(TwoInputModel):
        def forward(self, x, y):
            assert y is None
            return self.net(x)

    for pool in (PAIRS, data.TensorDataset(X, LABELS.float()), [{"x": X, "y": LABELS}]):
        with pytest.raises(ValueError, match=r"'y'.*may be a label.*call="):
            score_pool(SupervisedModel(), pool)
    assert len(score_pool(SupervisedModel(), PAIRS, call=lambda model, b: model(b[0], None))) == 10
    assert len(score_pool(TwoInputModel(), data.TensorDataset(*X.split(3, 1)))) == 10


def test_duplicate_batch_frame_ids_raise():
    def make_pool(ids):
        frames = NamedDataset(
            [{"input": X[i], "frame_id": n} for i, n in enumerate(ids)], broken={1}
        )
        del frames.ids
        return frames

    scores = score_pool(make_classifier(), make_pool([1, 9, 7]), on_error="skip")
    assert (scores.ids, list(scores.failed)) == ([1, 7], ["position 1"])
    for batch_size in (1, 4):
        with pytest.raises(ValueError, match="frame_id must name each frame once, but 7"):
            score_pool(
                make_classifier(), make_pool([1, 9, 7, 7]), batch_size=batch_size, on_error="skip"
            )


class RandomDataset(NamedDataset):
    """Uses torch's global generator from index `first_random_index` on."""

    def __init__(self, first_random_index):
        super().__init__(X)
        self.first_random_index = first_random_index

    def __getitem__(self, index):
        return X[0] + torch.randn(6) if index >= self.first_random_index else X[index]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("first_random_index", [0, 5])
def test_random_dataset_seeded_per_frame(first_random_index):
    expected = score_pool(
        make_classifier(), RandomDataset(first_random_index), prefetch=False
    ).values
    assert len(expected.unique()) == 10
    workers = data.DataLoader(
        RandomDataset(first_random_index), 3, num_workers=1, multiprocessing_context="fork"
    )
    for pool, batch_size in (
        (RandomDataset(first_random_index), 1),
        (RandomDataset(first_random_index), 4),
        (workers, 1),
    ):
        assert_close(score_pool(make_classifier(), pool, batch_size=batch_size).values, expected)


def test_random_iterable_seeded_per_batch():
    first, second = (
        score_pool(make_classifier(), (torch.randn(2, 6) for _ in range(8))) for _ in "ab"
    )
    assert len(first.values.unique()) == 16
    assert torch.equal(first.values, second.values)


def test_prefetch_thread_inherits_gpu(monkeypatch):
    selected_devices = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    prefetcher = Prefetcher(None, enabled=True)
    assert prefetcher.run_task(selected_devices.copy) == [3]
    prefetcher.close()


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        (torch.zeros(2000, 6), 1024),
        (NamedDataset(torch.zeros(40, 1, 64, 128)), 8),
        (data.TensorDataset(torch.zeros(40, 2048, 2), torch.zeros(40, 4096)), 8),
        (torch.zeros(6, 5, 64, 1024), 4),
        (NamedDataset([torch.zeros(points, 4) for points in (2, *[1000] * 9)]), 4),
        (NamedDataset(torch.zeros(40, 6), broken={0}), 4),
    ],
    ids=["features", "images", "with labels", "range images", "scans", "unreadable"],
)
def test_default_batch_size_depends_on_sample_size(pool, expected):
    assert open_pool(pool, None, LoadSeeder(0), BatchFormat()).batch_size == expected
    assert open_pool(pool, 3, LoadSeeder(0), BatchFormat()).batch_size == 3


@pytest.mark.parametrize("pool", [X, PAIRS, NamedDataset(X), SampleStream()])
def test_default_batch_size_preserves_scores(pool):
    model = make_classifier()
    assert_close(score_pool(model, pool, batch_size=None).values, score_pool(model, X).values)


@pytest.mark.parametrize("source", ["batches", "arrays", "samples", "collate"])
def test_source_may_reuse_one_buffer(source):
    model, samples, buffer = make_classifier(), randn(40, 6), torch.empty(4, 6)

    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (buffer[0].copy_(sample) for sample in samples)

    pool = {
        "batches": (buffer.copy_(batch) for batch in samples.split(4)),
        "arrays": (buffer.copy_(batch).numpy() for batch in samples.split(4)),
        "samples": Samples(),
        "collate": torch.utils.data.DataLoader(
            samples, 4, collate_fn=lambda items: torch.stack(items, out=buffer)
        ),
    }[source]
    assert_close(score_pool(model, pool).values, score_pool(model, samples).values)
