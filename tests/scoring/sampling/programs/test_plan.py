"""A program gives bitwise the results of a batch's own recording, or is not used."""

import array
import itertools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dal3d import Prediction
from dal3d.scoring.sampling.programs import cuda_graph, plan
from tests.scoring.helpers import (
    FunctionModel,
    assert_close,
    make_classifier,
    make_segmenter,
    randn,
    score_pool,
)
from tests.scoring.sampling.helpers import copy_by_pointer, modify_after_use, multiply_by_two

POOL = randn(20, 8)  # Five batches.


def make_model(body):
    return FunctionModel(
        lambda net, x: net.last(body(net, net.trunk(x).tanh())),
        trunk=nn.Linear(8, 8),
        a=nn.Linear(8, 8),
        drop=nn.Dropout(0.4),
        last=nn.Linear(8, 3),
    )


def assert_equals_unrecorded(monkeypatch, model, pool, **options):
    scores = score_pool(model, pool, passes=5, **options)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "compute_signature", lambda batch: None)
        expected = score_pool(model, pool, passes=5, **options)
    assert scores.plan == expected.plan
    assert torch.equal(scores.values, expected.values)
    assert torch.equal(scores.embedding, expected.embedding)


def assign_data(net, h):
    h.data = h * 2
    return net.drop(h)


def catch_error(net, h):
    try:
        return net.drop(h * float(h[0, 0] > 0))
    except Exception:
        return net.drop(h)


def write_to_constant(net, h):
    canvas = torch.zeros(h.shape, device=h.device)
    canvas[:, :4] = h[:, 4:]
    return net.drop(canvas)


# With the number of times that the model's code runs for five batches. A failed recording is rerun.
BODIES = {
    "linear head": (lambda n, h: n.drop(h), 2),
    "skip": (lambda n, h: n.a(n.drop(h)) + h, 2),
    "constant": (lambda n, h: n.drop(h + torch.arange(8, device=h.device)) * n.a.bias.exp(), 2),
    "modified after use": (modify_after_use, 2),
    "in-place dropout": (lambda n, h: n.a(F.dropout(h, inplace=True)) + h, 2),
    "in-place on the skip": (lambda n, h: h.add_(n.a(n.drop(h))), 2),
    "indices from values": (lambda n, h: n.drop(h.gather(1, h.argsort(1))), 2),
    "custom op": (lambda n, h: n.drop(multiply_by_two(h)), 2),
    "branch": (lambda n, h: n.drop(h if h[0, 0] > 0 else -h), 6),
    "tolist": (lambda n, h: n.drop(h.new_tensor(h.tolist())), 6),
    "shape from values": (lambda n, h: n.drop(h * len(h[h > 0])), 6),
    "error is caught": (catch_error, 6),
    "data is set": (assign_data, 6),
    "write to constant": (write_to_constant, 6),
    "branch on type": (lambda n, h: n.drop(h * 2 if type(h) is torch.Tensor else h), 6),
    "raw pointer": (lambda n, h: n.drop(copy_by_pointer(h.cpu()).to(h.device)), 6),
}


@pytest.mark.parametrize("name", BODIES)
def test_program_equals_recording_of_each_batch(name, monkeypatch, forward_calls, device):
    body, call_count = BODIES[name]
    assert_equals_unrecorded(monkeypatch, make_model(body).to(device), POOL)
    assert len(forward_calls) == call_count + 5


@pytest.mark.parametrize("options", [{}, {"embedding": "5"}, {"dropout": {"2": 0.2}}])
def test_program_applies_options(options, monkeypatch, forward_calls):
    assert_equals_unrecorded(monkeypatch, make_classifier(), randn(80, 6), batch_size=16, **options)
    assert len(forward_calls) == 2 + 5


@pytest.mark.parametrize(("batch_count", "call_count"), [(4, 4), (9, 4 + 2)])
def test_recording_of_large_activations_is_deferred(
    batch_count, call_count, monkeypatch, forward_calls
):
    monkeypatch.setattr(plan, "_LARGE_ACTIVATION_BYTES", 1)
    monkeypatch.setattr(plan, "_DEFERRED_BATCH_COUNT", 4)
    assert_equals_unrecorded(monkeypatch, make_classifier(), randn(batch_count, 6), batch_size=1)
    assert len(forward_calls) == call_count + batch_count


def test_program_recomputes_embedding_behind_a_mask(monkeypatch, forward_calls):
    model = make_model(lambda net, h: h * torch.empty_like(h).bernoulli_(0.5))
    assert_equals_unrecorded(monkeypatch, model, POOL)
    assert len(forward_calls) < 10


def test_program_recomputes_what_read_returns(monkeypatch, forward_calls):
    def read(output, batch):
        return Prediction(logits=output, mask=batch[0][:, 0] > batch[1][:, None, None])

    pool = torch.utils.data.TensorDataset(randn(20, 5, 4, 6), randn(20))
    assert_equals_unrecorded(monkeypatch, make_segmenter(), pool, read=read)
    assert len(forward_calls) == 2 + 5


@pytest.mark.parametrize("box_kernel_size", [1, 3])  # Fused boxes, and replayed ones.
def test_detector_with_constant_anchors_has_program(box_kernel_size, monkeypatch, forward_calls):
    def detect(net, x):
        features = net.drop(net.trunk(x))
        boxes = net.boxes(features).movedim(1, -1) * 0.01 + torch.arange(7.0)
        return Prediction(logits=net.classes(features), boxes=boxes, kind="sigmoid")

    model = FunctionModel(
        detect,
        trunk=nn.Conv2d(5, 8, 1),
        drop=nn.Dropout2d(0.2),
        classes=nn.Conv2d(8, 2, 1),
        boxes=nn.Conv2d(8, 7, box_kernel_size, padding=box_kernel_size // 2),
    )
    assert_equals_unrecorded(monkeypatch, model, randn(20, 5, 4, 6))
    assert len(forward_calls) == 2 + 5


def test_each_shape_has_its_own_program(monkeypatch, forward_calls):
    batches = [randn(2, 5, 4, 6 + index % 2, seed=index) for index in range(8)]
    assert_equals_unrecorded(monkeypatch, make_segmenter(), batches, batch_size=None)
    assert len(forward_calls) == 4 + 8


@pytest.mark.parametrize(
    ("get_scale", "call_count"),
    [
        (lambda batch: 1, 2),
        (lambda batch: batch["scale"], 4),
        (lambda batch: int(batch["drive"][0]), 7),
        (lambda batch: 1 + (batch["drive"][0] == "2"), 7),
    ],
    ids=["unread", "number", "converted string", "compared string"],
)
def test_program_respects_other_fields_of_batch(get_scale, call_count, monkeypatch, forward_calls):
    def call(model, batch):
        return model(batch["x"] * get_scale(batch))

    has_scale = call_count == 4
    batches = [
        {"x": randn(4, 6, seed=i), "drive": [str(i + 1)] * 4, "scale": 1 + has_scale * (i % 2)}
        for i in range(6)
    ]
    assert_equals_unrecorded(monkeypatch, make_classifier(), batches, call=call, batch_size=None)
    assert len(forward_calls) == call_count + 6


@pytest.mark.parametrize(
    "change_state",
    [
        lambda model, settings: setattr(model, "scale", 3),
        lambda model, settings: settings.update(scale=3),
        lambda model, settings: model.offset.add_(1),
    ],
    ids=["attribute", "closure", "buffer"],
)
def test_state_change_between_batches_discards_program(change_state):
    def score_with_change(**options):
        settings = {"scale": 1}
        model = make_model(lambda n, h: n.drop(h * n.scale * settings["scale"] + n.offset.exp()))
        model.scale, model.offset = 1, nn.Buffer(torch.zeros(8))

        def iter_batches():
            for index, batch in enumerate(POOL.split(4)):
                if index == 3:
                    change_state(model, settings)
                yield batch

        return score_pool(model, iter_batches(), prefetch=False, batch_size=None, **options).values

    assert_close(score_with_change(), score_with_change(reuse=False))


class SlottedCounter:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def increment_first(values):
    values[0] += 1
    return int(values[0])


def increment_count(holder):
    holder.count += 1
    return holder.count


def increment_in_module(_):
    COUNTERS.step += 1
    return COUNTERS.step


def increment_new_attribute(cls):
    cls.count = getattr(cls, "count", 0) + 1
    return cls.count


def move_item(lists):
    lists[1].insert(0, lists[0].pop())
    return len(lists[1])


COUNTERS = types.ModuleType("counters")
# Each has a factory of the state, and a function that increments and returns its count.
STATES = {
    "array": (lambda: np.zeros(3), increment_first),
    "large array": (lambda: np.zeros(1 << 20), increment_first),
    "object array": (lambda: np.array([[0], None], object), lambda s: increment_first(s[0])),
    "standard array": (lambda: array.array("i", [0]), increment_first),
    "bytearray": (lambda: bytearray(1), increment_first),
    "long list": (lambda: [0] * 5000, increment_first),
    "deep list": (lambda: [[[[[[[0]]]]]]], lambda s: increment_first(s[0][0][0][0][0][0])),
    "moved item": (lambda: ([None] * 99, []), move_item),
    "new class attribute": (lambda: type("Counter", (), {}), increment_new_attribute),
    "slots": (SlottedCounter, increment_count),
    "uncounted write": (lambda: torch.zeros(1), lambda s: increment_first(s.numpy())),
    "module attribute": (lambda: setattr(COUNTERS, "step", 0), increment_in_module),
}


@pytest.mark.parametrize("name", STATES)
def test_state_that_affects_only_late_batches_prevents_program(name, monkeypatch):
    make_state, increment = STATES[name]

    def score_from_initial_state():
        state = make_state()
        model = make_model(lambda net, h: net.drop(h * (1 + (increment(state) > 3))))
        return score_pool(model, POOL, passes=2).values

    values = score_from_initial_state()
    monkeypatch.setattr(plan, "compute_signature", lambda batch: None)
    assert torch.equal(values, score_from_initial_state())


def test_constant_state_allows_program(monkeypatch, forward_calls):
    model = make_model(lambda net, h: net.drop(h * net.options.scales[0]))
    model.options = types.SimpleNamespace(
        scales=np.array([2, np.nan]), date=np.datetime64("2020"), counter=SlottedCounter()
    )
    assert_equals_unrecorded(monkeypatch, model, POOL)
    assert len(forward_calls) == 2 + 5


def test_state_in_numpy_array_prevents_program():
    scale = np.ones(1)

    def preprocess(batch):
        scale[0] = batch.abs().max()
        return batch

    def read(output, batch):
        return output * scale.item()

    options = {"preprocess": preprocess, "read": read}
    model = make_model(lambda net, h: net.drop(h))
    expected = score_pool(model, POOL, reuse=False, **options)
    assert_close(score_pool(model, POOL, **options).values, expected.values)


def assign_rows(net, h):
    h[h[:, 0] > 0] = net.a.bias
    return net.drop(h)


@pytest.mark.parametrize(("body", "expected"), [(assign_rows, False), (BODIES["skip"][0], True)])
def test_synchronizing_operator_prevents_capture(body, expected, monkeypatch):
    results = []

    def record_result(tape, sequence):
        results.append(cuda_graph.is_capturable(sequence))
        return sequence

    monkeypatch.setattr(plan, "capture_if_profitable", record_result)
    score_pool(make_model(body), POOL)
    assert results[0] is expected


def test_side_effects_run_for_every_batch(capsys):
    model, sizes, counter = make_classifier(), [], itertools.count()
    score_pool(model, randn(20, 6), call=lambda m, x: (sizes.append(len(x)), m(x))[1])
    score_pool(model, randn(20, 6), call=lambda m, x: (next(counter), m(x))[1])
    model[0].register_forward_hook(lambda *_: print(end="."))
    score_pool(model, randn(20, 6))
    assert (sizes, next(counter), capsys.readouterr().out) == ([4] * 5, 5, ".....")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("make_network", "shape", "graph_count"),
    [(make_segmenter, (5, 6, 10), 1), (make_classifier, (6,), 3)],
)
def test_cuda_graph_equals_eager_replay(make_network, shape, graph_count, monkeypatch):
    replayed_graphs, replay = [], cuda_graph.CudaGraphFunction.__call__

    def record_replay(graph, *inputs):
        replayed_graphs.append(graph)
        return replay(graph, *inputs)

    monkeypatch.setattr(cuda_graph.CudaGraphFunction, "__call__", record_replay)
    model, pool = make_network().cuda(), randn(160, *shape)
    scores, expected = score_pool(model, pool), score_pool(model, pool, reuse=False)
    assert_close(scores.values, expected.values, 1e-3)
    assert_close(scores.embedding, expected.embedding, 1e-3)
    assert len(set(replayed_graphs)) == graph_count
    assert len(replayed_graphs) > 20 * graph_count
