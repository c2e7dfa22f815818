"""t-SNE of the embeddings of the pool, the picks, and labelled and augmented frames."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.scan import Array
from dal3d.learners import Learner, RangeSegmenter
from dal3d.learners.datasets import ArrayDataset, BatchDataset, BatchOptions
from dal3d.learners.detector import BevDetector
from dal3d.learners.folding import fold_batch_norm
from dal3d.learners.training.batches import has_example_overrides
from dal3d.loop.units import group_by_frame
from dal3d.report.document import Chart, PartUnavailableError, Section
from dal3d.report.limits import iterate_with_timeout, subsample_items
from dal3d.report.plots import plot_tsne
from dal3d.report.sources.base import ReportSource
from dal3d.scoring import score_pool

_MAX_POOL_FRAMES, _MAX_PICKS, _MAX_LABELLED_FRAMES = 400, 100, 32
_CHUNK_SIZE = 4
_TIMEOUT_SECONDS = 2
_AUGMENT_ATTEMPTS = 4  # An augmentation may apply with a probability below 1.


def build_embedding(source: ReportSource) -> Section:
    batch_number = source.get_current_picks()[-1].batch
    scores = source.load_scores(batch_number)
    if scores.embedding is None:
        raise PartUnavailableError("the scores contain no embedding")
    picked_ids = {pick.id for pick in source.results.picks(source.run, batch_number)}
    embeddings = scores.embedding.float().numpy()
    is_picked = np.array([frame_id in picked_ids for frame_id in scores.ids], bool)
    pool_rows = subsample_items(np.flatnonzero(~is_picked).tolist(), _MAX_POOL_FRAMES)
    pick_rows = subsample_items(np.flatnonzero(is_picked).tolist(), _MAX_PICKS)
    if len(np.unique(embeddings[pool_rows + pick_rows], axis=0)) < 3 or embeddings.shape[1] < 2:
        raise PartUnavailableError("t-SNE requires 3 distinct embeddings of 2 or more dimensions")
    groups = {"picked": embeddings[pick_rows]}
    with source.omit_on_error("Labelled and augmented samples in the t-SNE"):
        if scores.regions is not None:
            raise PartUnavailableError("labelled frames cannot be compared with regions")
        groups |= _embed_training_frames(source, batch_number)
        if "augmented" not in groups:
            raise PartUnavailableError("the learner has no augmentation that changes whole frames")
    unit = source.unit if scores.regions is None else "regions"
    caption = (
        f"t-SNE of {len(pool_rows):,} {unit} of the pool, darker where the score is higher, "
        f"and {len(pick_rows):,} of the last picks. Nearby points have similar embeddings; long "
        "distances are not meaningful."
    )
    if "augmented" in groups:
        caption += " Augmented samples far from all others are out of distribution."
    plot = partial(
        plot_tsne, embeddings[pool_rows], groups, scores=scores.values.numpy()[pool_rows]
    )
    chart = Chart("tsne", "Model embeddings", caption, plot, height=3.6)
    text = "Picks that form one cluster are likely redundant."
    return Section("The pool and the picks", text, [chart], column_count=1)


def _embed_training_frames(source: ReportSource, batch_number: int) -> dict[str, Array]:
    """Embed "labelled" and "augmented" training frames of the model that scored `batch_number`."""
    pick = next(pick for pick in source.get_current_picks() if pick.batch == batch_number)
    model, _ = source.rescore_pick(pick)
    round_number = source.batches[batch_number].round
    assert round_number is not None
    record = source.rounds_by_run[source.run.number][round_number]
    training_ids = source.results.get_training_ids(source.run, record)
    frame_ids = list(group_by_frame(training_ids))
    frames = source.open_labelled_frames(subsample_items(frame_ids, _MAX_LABELLED_FRAMES))
    learner, rng = model.learner, np.random.default_rng(0)
    # Embeddings of training crops are not comparable with those of whole scans.
    if isinstance(learner, RangeSegmenter):
        learner = dataclasses.replace(learner, crop=None)
    elif isinstance(learner, BevDetector):
        learner = dataclasses.replace(learner, window=None)
    get_all_examples = cache(lambda: learner.examples(frames))
    network = fold_batch_norm(model.network)
    options = source.get_scoring_options(batch_number)
    options.update(score="entropy", passes=1, read=learner.read, batch_size=learner.scoring_batch)
    groups: dict[str, list[Array]] = {}
    chunks = itertools.batched(rng.permutation(len(frames)).tolist(), _CHUNK_SIZE)
    for indices in iterate_with_timeout(chunks, _TIMEOUT_SECONDS):
        originals = [learner.input(frames[i]) for i in indices]
        augmented = (
            _augment_input(learner, frames[i : i + 1], original, get_all_examples, rng)
            for i, original in zip(indices, originals, strict=True)
        )
        inputs: Any = [*originals, *(tensor for tensor in augmented if tensor is not None)]
        pool = Subset(inputs, range(len(inputs)))  # A plain list would be read as batches.
        embeddings = score_pool(network, pool, **options).embedding
        assert embeddings is not None
        for index, row in enumerate(embeddings.float().numpy()):
            groups.setdefault("labelled" if index < len(originals) else "augmented", []).append(row)
    return {name: np.stack(rows) for name, rows in groups.items()}


def _augment_input(
    learner: Learner,
    single_frame: FrameSequence,
    original: Any,
    get_all_examples: Callable[[], Any],
    rng: np.random.Generator,
) -> Tensor | None:
    """Return an augmented version of `original`, the network input for `single_frame`.

    Returns None if no attempt changes it, or if the training input has another shape.
    """
    if not isinstance(original, Tensor):
        return None
    try:
        examples: Any = learner.examples(single_frame)
    except ValueError:  # The frame has no training example.
        return None
    is_batched = isinstance(examples, BatchDataset) and not has_example_overrides(learner)
    if not len(examples) or (not is_batched and type(learner).augment is Learner.augment):
        return None
    for _ in range(_AUGMENT_ATTEMPTS):
        if is_batched:
            size = len(examples.columns[0] if isinstance(examples, ArrayDataset) else examples)
            options = BatchOptions(size, 1, int(rng.integers(2**63)), torch.device("cpu"))
            try:
                batch: Any = next(examples.iter_batches(options))
            except ValueError:  # No pixel of the frame is labelled.
                return None
        else:
            batch = learner.collate([learner.augment(examples[0], rng, get_all_examples())])
        tensor = _capture_network_input(learner, batch)
        if not (
            isinstance(tensor, Tensor) and tensor.shape in (original.shape, (1, *original.shape))
        ):
            return None
        if not torch.equal(tensor := tensor.reshape(original.shape).to(original.dtype), original):
            return tensor
    return None


class _ForwardInterrupt(Exception):
    """Carries the arguments of a forward call."""


class _StubNetwork(nn.Module):
    """Raises its inputs. With a hook on the real network, a loss could still run its submodules."""

    def forward(self, *inputs: Any) -> None:
        raise _ForwardInterrupt(*inputs)


def _capture_network_input(learner: Learner, batch: Any) -> Any:
    """Return the first argument that `learner.loss` passes to its network for `batch`, or None."""
    try:
        learner.loss(_StubNetwork(), batch)
    except _ForwardInterrupt as interrupt:
        return interrupt.args[0]
    except AttributeError:  # The loss accesses an attribute of the network.
        pass
    return None
