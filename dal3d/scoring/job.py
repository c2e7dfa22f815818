"""Coordinate one `score_pool` call: compare the ranks' inputs, resume, score shards and merge."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from dal3d.common.hashing import compute_digest, describe_differences, to_json_value
from dal3d.scoring.acquisition.kind_inference import infer_kind
from dal3d.scoring.acquisition.reducer import ScoreReducer
from dal3d.scoring.defaults import BatchFormat
from dal3d.scoring.distributed import RankGroup
from dal3d.scoring.frame_ids import IDS_HINT, FrameId, convert_ids, validate_unique_ids
from dal3d.scoring.pool.batch import PoolShard, Positions
from dal3d.scoring.pool.indexed import IndexedPool
from dal3d.scoring.pool.prefetch import LoadSeeder, preserve_host_generators
from dal3d.scoring.pool.sources import Pool, open_pool
from dal3d.scoring.results.accumulator import ScoreAccumulator, restore_position_ids
from dal3d.scoring.results.fingerprint import compute_fingerprint, compute_sample_digests
from dal3d.scoring.results.frame_metadata import FrameMetadata, MetadataReader, get_source_frames
from dal3d.scoring.results.resume import ResumeDirectory, TemporaryResumeDirectory
from dal3d.scoring.results.scores import Scores, get_frame_positions, join_plans, merge_scores
from dal3d.scoring.runner import BatchFunction, BatchLimits, ShardRunner
from dal3d.scoring.sampling.executor import PassExecutor

_MAX_PROBED_FRAMES = 16


@dataclass(frozen=True, kw_only=True)
class ScoringJobOptions:
    """The arguments of `score_pool` that neither the executor nor the reducer holds."""

    batch_size: int | None
    batch_format: BatchFormat
    description: str
    class_names: list[str] | None
    ids: Sequence[FrameId] | None
    metadata: FrameMetadata
    skip_errors: bool
    directory: ResumeDirectory | None
    # Both are stored in settings.json, keys included. Only the shared ones must be equal across
    # ranks, because a function may have captured its rank's device.
    shared_settings: dict[str, Any]
    local_settings: dict[str, Any]
    preprocess: BatchFunction | None
    scans: BatchFunction | None
    maps: bool
    shard: bool
    prefetch: bool
    progress: bool


@dataclass(frozen=True)
class _RankState:
    """What each rank sends to the others before scoring."""

    requested_positions: Positions | None
    is_screened: bool
    fingerprint: dict[str, Any] = field(default_factory=dict)
    # Only rank 0's values of these are used.
    buffers: list[Tensor] = field(default_factory=list)
    stored_digests: dict[int, int] = field(default_factory=dict)
    stored_positions: Tensor | None = None
    directory_path: Path | None = None


class ScoringJob:
    """One `score_pool` call on one rank.

    Each step runs inside `RankGroup.gather`, so that an error on any rank is raised on all.
    """

    # Set by `open`, and the last by `score_frames`.
    _group: RankGroup
    _pool: Pool
    _has_dataset_ids: bool
    _states: list[_RankState]
    _runner: ShardRunner

    def __init__(
        self,
        executor: PassExecutor,
        reducer: ScoreReducer,
        source: Any,
        options: ScoringJobOptions,
    ) -> None:
        self._executor, self._reducer = executor, reducer
        self._source, self._options = source, options
        reducer.options.validate_pass_count(executor.pass_count)
        self._settings = reducer.options.settings | {
            "passes": executor.pass_count,
            "seed": executor.seed,
        }
        self._directory, self._metadata = options.directory, options.metadata
        self._metadata_reader: MetadataReader | None = None
        self._resumed_scores = merge_scores([])
        self._accumulator: ScoreAccumulator | None = None
        self._batch_limits = BatchLimits()

    @property
    def has_regions(self) -> bool:
        return self._reducer.options.region_size is not None

    def run(self) -> Scores:
        """Score the pool and return the scores of all ranks."""
        with self.open():
            return self.save_result(self.score_frames())

    @contextmanager
    def open(self, *, is_screened: bool = False, parent: Self | None = None) -> Iterator[None]:
        """Open the pool and the directory, for the other methods.

        Args:
            is_screened: Whether another job may screen the pool for this one.
            parent: The open job that this one screens for, whose pool it shares.
        """
        device = self._executor.device
        gpus = [device] if device and device.type == "cuda" else []
        with (
            torch.inference_mode(False),
            torch.random.fork_rng(devices=gpus),
            preserve_host_generators(),
        ):
            self._group = RankGroup(self._options.shard)
            if parent is not None:
                self._pool, self._has_dataset_ids = parent._pool, parent._has_dataset_ids
                self._metadata_reader = parent._metadata_reader
                self._directory = parent._directory and parent._directory.get_screening_directory()
            self._states = self._group.gather(lambda: self._prepare_inputs(is_screened, parent))
            if isinstance(self._directory, TemporaryResumeDirectory):
                self._directory.path = self._states[0].directory_path or self._directory.path
            try:
                yield
            except BaseException:
                if self._directory and self._group.rank == 0:
                    self._directory.release_if_empty()
                raise

    def score_frames(self, positions: Tensor | None = None) -> Scores:
        """Score the frames at the sorted `positions`, by default all, on all ranks together."""
        self._accumulator = None
        try:
            scores = self._score_all_shards(positions)
        except BaseException as error:
            self._attach_finished_scores(error)
            raise
        return self._finalize_scores(scores)

    def save_result(self, scores: Scores) -> Scores:
        """Store the final `scores` in the directory, if there is one, and return them."""
        if directory := self._directory:
            self.run_on_first_rank(lambda: directory.save_result(scores))
        return scores

    def run_on_first_rank[T](self, task: Callable[[], T]) -> T:
        """Run `task` on rank 0, and return its result on every rank."""
        return cast(T, self._group.gather(lambda: None if self._group.rank else task())[0])

    def count_screenable_frames(self) -> int:
        """Return the pool's size; 0 if it cannot be read again, or its run began with no budget."""
        positions = _create_shard(self._states, 0).requested_positions
        return len(positions) if positions is not None and self._states[0].is_screened else 0

    def is_head_fused(self) -> bool:
        """Return whether passes cost almost nothing, judged by the first readable frame."""

        def score_first_frame() -> bool:
            positions = _create_shard(self._states, 0).requested_positions
            assert positions is not None
            accumulator = self._create_accumulator(None, skip_errors=True)
            # The reducer checks some inputs only in its first batch, so this run uses a copy.
            runner = self._create_runner(accumulator, copy.copy(self._reducer))
            for start in range(min(len(positions), _MAX_PROBED_FRAMES)):
                shard = PoolShard(positions[start : start + 1], None, 0, 1)
                with suppress(Exception):  # Scoring the pool raises it again.
                    runner.score_shard(shard, RankGroup(shard=False), progress=False)
                if accumulator.frame_count:
                    break
            return self._executor.plan_name.startswith("linear head")

        return self.run_on_first_rank(score_first_frame)

    def combine_components(self, scores: Scores) -> Scores:
        """Return `scores` with `values` computed from their components."""
        if scores.frames is not None:
            scores = dataclasses.replace(scores, frames=self.combine_components(scores.frames))
        if not len(scores):
            return scores
        return dataclasses.replace(
            scores, values=self._reducer.options.combine_scores(scores.components)
        )

    def _prepare_inputs(self, is_screened: bool, parent: Self | None) -> _RankState:
        """Open the pool and, on rank 0, load the scores of earlier runs."""
        executor, directory, is_first_rank = self._executor, self._directory, self._group.rank == 0
        if parent is None:
            self._open_pool()
        pool = self._pool
        if not directory and self._group.world_size == 1:
            return _RankState(pool.requested_positions, is_screened)
        settings = to_json_value(self._settings | self._options.shared_settings)
        fingerprint = compute_fingerprint(executor, pool) | settings
        if directory and is_first_rank:
            buffers = {"buffers": compute_digest(executor.get_buffers())}
            local_settings = to_json_value(self._options.local_settings | buffers)
            is_compared = directory.rejects_other_pools and not self._has_dataset_ids
            digests = compute_sample_digests(pool) if is_compared else {}
            directory.is_screened = is_screened
            self._resumed_scores = directory.load_finished(fingerprint | local_settings, digests)
            is_screened = directory.is_screened
        return _RankState(
            pool.requested_positions,
            is_screened,
            fingerprint,
            [buffer.cpu() for buffer in executor.get_buffers()] if is_first_rank else [],
            _get_stored_digests(self._resumed_scores),
            get_frame_positions(self._resumed_scores),
            directory.path if directory else None,
        )

    def _open_pool(self) -> None:
        options, seeder = self._options, LoadSeeder(self._executor.seed, self._executor.device)
        self._pool = open_pool(self._source, options.batch_size, seeder, options.batch_format)
        self._has_dataset_ids = self._pool.ids is not None
        self._pool.ids = _resolve_ids(self._pool, options.ids)
        self._load_metadata()

    def _load_metadata(self) -> None:
        """Start to read drives, times and poses, so that a bad pose file fails early."""
        if not isinstance(self._pool, IndexedPool):
            return
        self._metadata.validate_length(len(self._pool.source))
        if (frames := get_source_frames(self._pool.source)) is not None:
            self._metadata_reader = MetadataReader(frames, skip=self._options.skip_errors)
            self._pool.on_load = self._metadata_reader.read_rows

    def _score_all_shards(self, positions: Tensor | None) -> Scores:
        shards = self._group.gather(lambda: self._score_shard(positions))
        reused = list(itertools.chain.from_iterable(reused for _, reused in shards))
        resumed = self._group.gather(lambda: self._take_resumed_scores(reused))[0]
        scores = merge_scores([*(scores for scores, _ in shards), resumed])
        frames = scores.get_frame_scores()
        if not len(frames) and positions is None:  # Every frame failed, so the model is at fault.
            self._group.gather(self._runner.raise_first_model_error)
        if self._pool.ids is None:  # Each rank has checked only its own shard.
            validate_unique_ids(frames.ids, "frame_id", IDS_HINT)
        return scores

    def _score_shard(self, positions: Tensor | None) -> tuple[Scores, list[int]]:
        """Return the new scores of this rank's share of `positions`, and those that need none."""
        options, rank = self._options, self._group.rank
        self._accumulator = self._create_accumulator(self._directory, options.skip_errors)
        self._runner = self._create_runner(self._accumulator, self._reducer)
        with _override_buffers(self._executor, self._states[0].buffers if rank else []):
            shard = _create_shard(self._states, rank)
            if positions is not None:
                shard = dataclasses.replace(shard, requested_positions=positions.numpy())
            scores = self._runner.score_shard(shard, self._group, progress=options.progress)
        return scores, self._accumulator.reused_positions

    def _create_accumulator(
        self, directory: ResumeDirectory | None, skip_errors: bool
    ) -> ScoreAccumulator:
        region_size = self._reducer.options.region_size
        return ScoreAccumulator(
            self._pool.ids, directory, region_size=region_size, skip_errors=skip_errors
        )

    def _create_runner(self, accumulator: ScoreAccumulator, reducer: ScoreReducer) -> ShardRunner:
        options = self._options
        return ShardRunner(
            self._executor,
            reducer,
            self._pool,
            accumulator,
            self._batch_limits,
            infer_kind=functools.partial(
                infer_kind,
                outputs=options.shared_settings["outputs"],
                read=options.local_settings["read"],
            ),
            preprocess=options.preprocess,
            scans=options.scans,
            maps=options.maps,
            prefetch=options.prefetch,
        )

    def _take_resumed_scores(self, positions: list[int]) -> Scores:
        """Return the stored scores, which only rank 0 has, of the frames at `positions`."""
        stored = self._resumed_scores
        is_reused = np.isin(get_frame_positions(stored).numpy(), positions)
        return stored.take_frames(torch.from_numpy(np.flatnonzero(is_reused)))

    def _attach_finished_scores(self, error: BaseException) -> None:
        if self._accumulator:
            with suppress(Exception):  # A second error must not hide `error`.
                resumed = self._take_resumed_scores(self._accumulator.reused_positions)
                finished = merge_scores([resumed, self._accumulator.get_scores()])
                vars(error)["scores"] = self._finalize_scores(finished)

    def _finalize_scores(self, scores: Scores) -> Scores:
        """Add the combined values, settings and frame metadata to the merged `scores`."""
        frames, positions = scores.get_frame_scores(), get_frame_positions(scores)
        metadata = self._metadata
        if self._metadata_reader:
            columns = self._metadata_reader.read_columns(positions.tolist())
            metadata = FrameMetadata.from_values(*columns).override_with(metadata)
        frames = self._finalize_rows(frames, **vars(metadata.take(positions)))
        scores = frames if scores.frames is None else self._finalize_rows(scores, frames=frames)
        scores = self.combine_components(scores)
        return restore_position_ids(scores) if self._pool.ids is None else scores

    def _finalize_rows(self, scores: Scores, **fields: Any) -> Scores:
        has_embedding = scores.embedding is not None and scores.embedding.numel() > 0
        names = self._options.class_names
        class_count = len(names or ()) if scores.histogram is None else scores.histogram.shape[1]
        scores = dataclasses.replace(
            scores,
            embedding=scores.embedding if has_embedding else None,
            pass_counts=torch.full((len(scores),), self._executor.pass_count, dtype=torch.int32),
            settings=self._settings | {"kind": scores.settings.get("kind", self._reducer.kind)},
            class_names=names if names and len(names) == class_count else None,
            plan=join_plans([scores.plan, self._options.description]),
            **fields,
        )
        if len(scores) and self._reducer.options.is_temporal:
            from dal3d.scoring.predictions.temporal import add_temporal_score  # Imports numba.

            scores = add_temporal_score(scores)
        return scores


def _get_stored_digests(scores: Scores) -> dict[int, int]:
    digests = scores.get_frame_scores().input_digests or ()
    pairs = zip(get_frame_positions(scores).tolist(), digests, strict=False)
    return {position: digest for position, digest in pairs if digest is not None}


def _resolve_ids(pool: Pool, ids: Sequence[FrameId] | None) -> list[FrameId] | None:
    """Validate and return `ids`, or else the ids of `pool`; None if neither exists."""
    ids = pool.ids if ids is None else ids
    if ids is None:
        return None
    ids = convert_ids(ids)
    if isinstance(pool, IndexedPool) and len(ids) != len(pool.source):
        raise ValueError(f"ids has {len(ids)} names for a pool of {len(pool.source)} frames")
    validate_unique_ids(ids, "ids", IDS_HINT)
    return ids


def _create_shard(states: list[_RankState], rank: int) -> PoolShard:
    """Check that all ranks' `states` agree, and return the shard of `rank`."""
    first = states[0]
    for other_rank, state in enumerate(states):
        if differences := describe_differences(first.fingerprint, state.fingerprint):
            raise ValueError(
                f"rank {other_rank} differs from rank 0 in its model, pool or options "
                f"({differences}); use the same on every rank, or pass shard=False"
            )
    requested = first.requested_positions
    if requested is not None and len(states) > 1:  # Each rank's sampler may cover only a subset.
        parts = [s.requested_positions for s in states if s.requested_positions is not None]
        requested = np.unique(np.concatenate(parts))
    positions = first.stored_positions
    finished = np.empty(0, np.int64) if positions is None else positions.numpy()
    if requested is not None and not np.isin(finished, requested).all():
        raise ValueError(
            "out holds scores of frames that this loader's sampler excludes; choose a new directory"
        )
    return PoolShard(
        requested, first.stored_digests if first.directory_path else None, rank, len(states)
    )


@contextmanager
def _override_buffers(executor: PassExecutor, values: list[Tensor]) -> Iterator[None]:
    """Set the buffers of `executor` to rank 0's `values` temporarily, as DDP would.

    BatchNorm statistics differ between ranks after training.
    """
    originals = [buffer.clone() for buffer in executor.get_buffers()] if values else []

    def assign_buffers(sources: list[Tensor]) -> None:
        for buffer, source in zip(executor.get_buffers(), sources, strict=False):
            if not torch.equal(buffer, source.to(buffer.device)):
                buffer.data.copy_(source)

    assign_buffers(values)
    try:
        yield
    finally:
        assign_buffers(originals)
