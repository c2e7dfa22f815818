"""Small models, and reference implementations of their scores."""

import torch
from torch import nn

import dal3d


def score_pool(*args, **options):
    """Call dal3d.score_pool with `args`, in batches of 4 so that small pools span several."""
    defaults = {} if len(args) > 5 else {"batch_size": 4}
    return dal3d.score_pool(*args, **{"progress": False} | defaults | options)


def build_with_seed(factory, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return factory()


def randn(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_classifier(seed=0, p=0.5):
    return build_with_seed(
        lambda: nn.Sequential(
            nn.Linear(6, 16),
            nn.BatchNorm1d(16),
            nn.ReLU(),
            nn.Dropout(p),
            nn.Linear(16, 16),
            nn.ReLU(),
            nn.Dropout(p),
            nn.Linear(16, 4),
        ),
        seed,
    )


def make_segmenter(dropout=None, head=None):
    return build_with_seed(
        lambda: nn.Sequential(
            nn.Conv2d(5, 8, 3, padding=1),
            nn.ReLU(),
            nn.Dropout2d(0.3) if dropout is None else dropout,
            head() if head else nn.Conv2d(8, 3, 3, padding=1),
        )
    )


class FunctionModel(nn.Module):
    """A model from a function `forward(net, x)` and its submodules."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.function = forward
        for name, module in modules.items():
            self.add_module(name, module)
        with torch.no_grad():
            for index, parameter in enumerate(self.parameters()):
                parameter.copy_(randn(*parameter.shape, seed=index) * 0.5)

    def forward(self, x):
        return self.function(self, x)


class FrameCounter(nn.Module):
    """Counts the frames that its module has seen."""

    def __init__(self, module):
        super().__init__()
        self.module, self.frame_count = module, 0

    def forward(self, x):
        self.frame_count += len(x)
        return self.module(x)


class NamedDataset(torch.utils.data.Dataset):
    def __init__(self, samples, broken=()):
        self.samples, self.broken = samples, broken
        self.ids = [f"08/{index:06}" for index in range(len(samples))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("the file is cut short")
        return self.samples[index]


def compute_entropy(probabilities, axis):
    return torch.special.entr(probabilities).sum(axis)


def compute_bald(logits):
    """Return the BALD scores [B, *cells] of `logits` [T, B, C, *cells], in float64."""
    probabilities = logits.cpu().double().softmax(2)
    return compute_entropy(probabilities.mean(0), 1) - compute_entropy(probabilities, 2).mean(0)


def sum_cells(cells):
    return cells.reshape(len(cells), -1).sum(1)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu().double(), atol=tolerance, rtol=10 * tolerance
    )


def assert_equals_plain_passes(model, pool, plan, passes=6, batch_size=3, **options):
    scores = score_pool(model, pool, passes=passes, batch_size=batch_size, **options)
    expected = [
        dal3d.mc_predict(model, batch, passes, **options) for batch in pool.split(batch_size)
    ]
    assert_close(scores.values, sum_cells(compute_bald(torch.cat(expected, 1))))
    assert scores.values.min() > 0
    assert scores.plan.startswith(plan), scores.plan
    return scores
