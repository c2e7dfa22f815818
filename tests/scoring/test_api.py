"""`score_pool` end to end: results, side effects, supported models and errors."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dal3d
from dal3d import mc_predict, ops
from dal3d.scoring import FrameError, Prediction, checkpoint_ensemble
from tests.scoring.helpers import (
    FunctionModel,
    NamedDataset,
    assert_close,
    assert_equals_plain_passes,
    compute_bald,
    compute_entropy,
    make_classifier,
    make_segmenter,
    randn,
    score_pool,
    sum_cells,
)


@pytest.mark.parametrize("score", ops.SCORES)
@pytest.mark.parametrize("aggregate", ops.AGGREGATES)
@pytest.mark.parametrize("dropout", [nn.Dropout2d(0.3), nn.Dropout(0.3)])
def test_scores_match_plain_passes(score, aggregate, dropout, device):
    model, pool = make_segmenter(dropout).to(device), randn(5, 5, 6, 10)
    expected = ops.uncertainty(mc_predict(model, pool, 7, 3), score, aggregate=aggregate)
    scores = score_pool(model, pool, score, 7, aggregate, 2, 3)
    assert scores.ids == [0, 1, 2, 3, 4]
    assert_close(scores.values, expected)


def test_scores_invariant_to_batch_size_and_order(device):
    model, pool = make_classifier().to(device), randn(11, 6)
    expected = score_pool(model, pool, batch_size=11).values
    assert_close(score_pool(model, pool, batch_size=1).values, expected)
    assert_close(score_pool(model, pool.flip(0).to(device)).values.flip(0), expected)


def test_pool_accepts_expanded_tensor(device):
    model, frame = make_classifier().to(device), randn(1, 6)
    expected = score_pool(model, frame).values.expand(5)
    assert_close(score_pool(model, frame.expand(5, 6)).values, expected)


def collate_padded(images):
    width = max(image.shape[-1] for image in images)
    return torch.stack([nn.functional.pad(image, (0, width - image.shape[-1])) for image in images])


@pytest.mark.parametrize("layer_index", [1, 3])
def test_untracked_batch_norm_scores_frames_individually(layer_index, device):
    model = (
        make_segmenter()
        .insert(layer_index, nn.BatchNorm2d(8, track_running_stats=False))
        .to(device)
    )
    pool = randn(5, 5, 6, 10) * torch.arange(1, 6).view(-1, 1, 1, 1)
    ragged = [image[..., : 6 + index] for index, image in enumerate(pool)]
    loader = DataLoader(ragged, 3, collate_fn=collate_padded)
    for source, frames in (pool, pool), (pool.split(3), pool), (loader, ragged):
        expected = torch.cat(
            [sum_cells(compute_bald(mc_predict(model, frame[None]))) for frame in frames]
        )
        assert_close(score_pool(model, source).values, expected)


def test_untracked_batch_norm_rejects_inseparable_frames():
    model = make_classifier()
    model[1] = nn.BatchNorm1d(16, track_running_stats=False)
    concatenated = [{"input": randn(8, 6), "batch": torch.arange(8) // 4}]
    for pool in randn(8, 6), concatenated:
        with pytest.raises(ValueError, match="track_running_stats=True"):
            score_pool(model, pool)


@pytest.mark.parametrize("fails", [False, True])
def test_score_pool_restores_model_and_rng_state(fails, device):
    model, pool = make_classifier().to(device), randn(8, 6)
    model[3].eval()
    if fails:
        pool[5] = torch.nan
    before = copy.deepcopy(model.state_dict())
    attributes = [dict(vars(module)) for module in model.modules()]
    generators = [torch.get_rng_state] + [torch.cuda.get_rng_state] * (device.type == "cuda")
    states = [state() for state in generators]
    loader = DataLoader(pool, 2, shuffle=True, sampler=None)
    options = {"dropout": {"0": 0.1}, "outputs": "7", "embedding": "4"}
    if fails:
        with pytest.raises(FrameError):
            score_pool(model, loader, **options)
    else:
        score_pool(model, loader, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [vars(module) for module in model.modules()] == attributes
    assert not any(module._forward_hooks for module in model.modules())
    assert all(torch.equal(state(), old) for state, old in zip(generators, states, strict=True))
    assert torch.is_grad_enabled()


def test_progress_bar_counts_frames(capsys):
    dal3d.score_pool(make_classifier(), randn(9, 6))
    assert "9/9" in capsys.readouterr().err


def test_empty_pool_returns_empty_scores():
    assert score_pool(make_classifier(), randn(0, 6)).values.shape == (0,)
    assert score_pool(make_classifier(), []).ids == []


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize(
    "model",
    [
        make_classifier(p=0.0),
        nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 4)),
        FunctionModel(
            lambda net, x: (net.drop(x), net.a(x))[1], drop=nn.Dropout(), a=nn.Linear(6, 4)
        ),
    ],
)
def test_inactive_dropout_rejects_bald_allows_entropy(model, reuse):
    with pytest.raises(ValueError, match=r"no active dropout.*dropout=\{"):
        score_pool(model, randn(5, 6), reuse=reuse)
    expected = compute_entropy(model.eval()(randn(5, 6)).softmax(1), 1)
    assert_close(score_pool(model, randn(5, 6), "entropy", reuse=reuse).values, expected.detach())


def test_missing_dropout_fails_early():
    batches = (randn(2, 6) for _ in range(100))
    with pytest.raises(ValueError, match="no active dropout"):
        score_pool(nn.Linear(6, 4), batches)
    assert len(list(batches)) > 70


def test_conditional_dropout_scores_reached_frames():
    model = FunctionModel(lambda net, x: net.drop(x) if x[0, 0] > 0 else x, drop=nn.Dropout())
    values = score_pool(model, torch.tensor([[-1.0, 2.0], [1.0, 2.0]]), batch_size=1).values
    assert values[0] < 1e-6 < 0.01 < values[1]


def test_added_dropout_drops_image_channels(device):
    model, pool = make_segmenter(nn.Identity()).to(device), randn(4, 5, 6, 10)
    assert_equals_plain_passes(model, pool, "linear head", dropout={"1": 0.2})
    dropped = mc_predict(model, pool, dropout={"0": 0.2}, outputs="0") == 0
    assert torch.equal(dropped.any(-1), dropped.all(-1))
    assert dropped.float().mean().item() == pytest.approx(0.2)


def test_softmax_output_requires_kind_probs():
    model, pool = make_classifier().append(nn.Softmax(1)), randn(5, 6)
    with pytest.raises(ValueError, match="kind='probs'"):
        score_pool(model, pool)
    assert_close(
        score_pool(model, pool, kind="probs").values, score_pool(make_classifier(), pool).values
    )


def test_single_class_output_requires_kind_sigmoid():
    model, pool = make_segmenter(head=lambda: nn.Conv2d(8, 1, 1)), randn(3, 5, 4, 6)
    with pytest.raises(ValueError, match="kind='sigmoid'"):
        score_pool(model, pool)
    logits = mc_predict(model, pool)
    expected = sum_cells(compute_bald(torch.cat([logits, torch.zeros_like(logits)], 2)))
    assert_close(score_pool(model, pool, kind="sigmoid").values, expected)


def test_ensemble_disables_dropout(device):
    members, pool = [make_classifier(seed).to(device) for seed in range(3)], randn(7, 6)
    scores = score_pool(members, pool)
    with torch.no_grad():
        logits = torch.stack([member.eval()(pool.to(device)) for member in members])
    assert_close(scores.values, compute_bald(logits))
    assert_close(mc_predict(members, pool), logits)
    assert (scores.plan, scores.embedding.shape) == ("ensemble", (7, 16))
    with pytest.raises(ValueError, match="members give the same"):
        score_pool([members[0], members[0]], pool)


def test_ensemble_members_share_random_state():
    def make_member(layer):
        return FunctionModel(lambda net, x: net.layer(x[:, torch.randperm(50)[:20]]), layer=layer)

    first, second, pool = (
        make_member(nn.Linear(4, 3)),
        make_member(nn.Linear(4, 3)),
        randn(2, 50, 4),
    )
    second.layer.bias.data += 1  # The same probabilities, from other logits.
    assert score_pool([first, second], pool).values.max() < 1e-4


def test_score_pool_supports_sparse_buffers_and_lazy_layers(tmp_path):
    model = make_classifier()
    model.register_buffer("adjacency", torch.eye(3).to_sparse())
    expected = score_pool(make_classifier(), randn(3, 6)).values
    assert_close(score_pool(model, randn(3, 6), out=tmp_path).values, expected)
    assert_equals_plain_passes(make_classifier().append(nn.LazyLinear(3)), randn(3, 6), "")


def test_checkpoint_ensemble_loads_state_dicts_and_safetensors(tmp_path):
    from safetensors.torch import save_model

    members, pool = [make_classifier(seed) for seed in range(2)], randn(7, 6)
    save_model(members[1], tmp_path / "1.safetensors")
    checkpoints = [members[0].state_dict(), tmp_path / "1.safetensors"]
    scores = score_pool(checkpoint_ensemble(make_classifier(9), checkpoints), pool)
    assert_close(scores.values, score_pool(members, pool).values)
    torch.save(members[0].state_dict(), tmp_path / "0.pt")
    with pytest.raises(ValueError, match="not a safetensors file"):
        checkpoint_ensemble(make_classifier(), [tmp_path / "0.pt"])


def compile_in_place(model):
    model.compile(backend="eager")
    return model


def compile_submodule(model):
    model[3] = torch.compile(model[3], backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap", [lambda m: torch.compile(m, backend="eager"), compile_in_place, compile_submodule]
)
def test_compiled_model_matches_eager(wrap):
    model, pool = wrap(make_classifier().eval()), randn(7, 6)
    model(pool)
    assert_close(score_pool(model, pool).values, score_pool(make_classifier(), pool).values)


def test_lightning_module_matches_plain_passes():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_classifier()

        def predict_step(self, batch, batch_idx):
            return self.net(batch)

    class TaskWithForward(Task):
        def forward(self, x):
            return self.net(x)

    for task in (Task(), TaskWithForward()):
        assert_equals_plain_passes(task, randn(7, 6), "tape")


def make_dataset_with_nan(position):
    pool = randn(9, 5, 4, 6)
    pool[position, 2, 1, 1] = torch.nan
    return NamedDataset(pool)


@pytest.mark.parametrize(
    ("pool", "reason"),
    [
        (make_dataset_with_nan(6), "not finite"),
        (NamedDataset(randn(9, 5, 4, 6), broken={6}), "cannot be read"),
    ],
)
@pytest.mark.parametrize("aggregate", ["sum", "max"])
def test_bad_frame_error_reports_id(pool, reason, aggregate, device):
    model = make_segmenter().to(device)
    expected = score_pool(model, randn(9, 5, 4, 6), aggregate=aggregate).values
    with pytest.raises(FrameError, match=f"08/000006.*{reason}") as raised:
        score_pool(model, pool, aggregate=aggregate)
    assert raised.value.frame == "08/000006"
    assert_close(raised.value.scores.values[:6], expected[:6])

    scores = score_pool(model, pool, aggregate=aggregate, on_error="skip")
    assert list(scores.failed) == ["08/000006"]
    assert reason in scores.failed["08/000006"]
    assert scores.ids == pool.ids[:6] + pool.ids[7:]
    assert_close(scores.values, expected[scores.positions])


class MemoryLimitedModel(nn.Module):
    """Simulates running out of memory on more than `limit` frames."""

    def __init__(self, limit):
        super().__init__()
        self.net, self.limit, self.sizes = make_classifier(), limit, []

    def forward(self, batch):
        x = batch["x"] if isinstance(batch, dict) else batch
        self.sizes.append(len(x))
        if len(x) > self.limit:
            raise (torch.OutOfMemoryError if len(x) % 8 else RuntimeError)("CUDA out of memory")
        return self.net(x)


def collate_to_dict(samples):
    return {"x": torch.stack(samples), "batch_size": len(samples)}


@pytest.mark.parametrize(
    "pool",
    [randn(16, 6), randn(16, 6).split(8), DataLoader(randn(16, 6), 8, collate_fn=collate_to_dict)],
)
def test_out_of_memory_halves_batch(pool):
    model = MemoryLimitedModel(limit=3)
    scores = score_pool(model, pool, batch_size=8)
    assert model.sizes == [8, 4] + [2] * 8
    assert_close(scores.values, score_pool(MemoryLimitedModel(99), randn(16, 6)).values)


def test_cpu_splits_large_image_batches():
    model = nn.Sequential(nn.Conv2d(1, 32, 1), nn.Dropout2d(0.2), nn.Conv2d(32, 3, 1))
    pool, sizes = randn(8, 1, 64, 1024), []
    expected = score_pool(model, pool, passes=2, batch_size=1).values
    model[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert_close(score_pool(model, pool, passes=2, batch_size=4).values, expected)
    assert sizes == [4, 2, 2]


def test_out_of_memory_raises_for_unsplittable_batch():
    with pytest.raises(torch.OutOfMemoryError, match="CUDA"):
        score_pool(MemoryLimitedModel(limit=0), randn(4, 6))
    with pytest.raises(torch.OutOfMemoryError, match="smaller batches"):
        score_pool(MemoryLimitedModel(limit=1), [collate_to_dict(list(randn(4, 6)))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "bold"}, "score must be one of"),
        ({"score": {}}, "score must be one of"),
        ({"score": "total_variance"}, "needs boxes"),
        ({"aggregate": "median"}, "aggregate must be one of"),
        ({"kind": "softmax"}, "there is no kind 'softmax'"),
        ({"passes": 0}, "passes must be"),
        ({"passes": 1}, "at least 2 passes"),
        ({"seed": -1}, "seed must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"outputs": "77"}, r"no module.*\['7'\]"),
        ({"dropout": {"1": 20}}, "between 0 and 1"),
        ({"ids": ["a", "b"]}, "2 names for a pool of 3"),
        ({"ids": ["a", "b", "a"]}, "'a' is repeated"),
        ({"class_weights": [1, 2]}, "each of 4 classes"),
        ({"read": lambda out, _: {"a": out, "b": out}}, r"keys \['a', 'b'\].*read="),
        ({"read": lambda out, _: [out, out]}, "each of the batch's 3 frames, got 2"),
        ({"read": lambda out, _: out.repeat(2, 1)}, "6 rows for a batch of 3"),
        (
            {"read": lambda out, _: Prediction(logits=out, mask=torch.ones(2))},
            r"mask must be \[3\]",
        ),
        ({"read": lambda out, _: Prediction(logits=out, frame=torch.arange(1, 4))}, "0 to 2"),
    ],
)
def test_score_pool_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        score_pool(make_classifier(), randn(3, 6), **options)


def test_score_pool_rejects_invalid_model_and_pool_types():
    with pytest.raises(TypeError, match="model must be"):
        score_pool("model.pt", randn(3, 6))
    with pytest.raises(TypeError, match="open_dataset"):
        score_pool(make_classifier(), "/data/kitti")
