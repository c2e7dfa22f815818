"""Score one rank's shard of a pool, splitting batches that fail or do not fit in memory."""

import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from dal3d.common.progress import make_progress_bar
from dal3d.scoring.acquisition.reducer import ScoreReducer
from dal3d.scoring.distributed import RankGroup
from dal3d.scoring.frame_ids import IDS_HINT, FrameId, convert_ids, validate_unique_ids
from dal3d.scoring.model.pytree import describe_tree
from dal3d.scoring.model.wrapper import get_model_input, is_raised_by_model
from dal3d.scoring.pool.batch import LoadTask, PoolBatch, PoolShard
from dal3d.scoring.pool.collate import move_to_device, pin_batch, slice_batch, stack_single_frame
from dal3d.scoring.pool.concatenated import find_row_frames, split_frames
from dal3d.scoring.pool.indexed import IndexedPool
from dal3d.scoring.pool.prefetch import Prefetcher
from dal3d.scoring.pool.sources import Pool
from dal3d.scoring.results.accumulator import ScoreAccumulator, format_placeholder_id
from dal3d.scoring.results.batch_scores import BatchScores
from dal3d.scoring.results.scores import Scores
from dal3d.scoring.sampling.executor import PassExecutor, is_out_of_memory
from dal3d.scoring.sampling.sites import SingleFrameRequiredError
from dal3d.scoring.sampling.suggestion import suggest_dropout_module

# A model may reach its dropout on some frames only. After this many batches, assume it never does.
_MAX_BATCHES_WITHOUT_VARIATION = 16
# If the model raises on this many frames before it scores one, the model is at fault.
_MAX_INITIAL_FAILURES = 64
# On a CPU, larger activations exceed the cache, and malloc maps and zeroes new pages for each.
_MAX_CPU_ACTIVATION_BYTES = 16 << 20
_CALL_HINT = "If the model takes it in another form, pass call=lambda model, batch: model(...)"
_BATCH_NORM_HINT = (
    "The model has a BatchNorm without running statistics, which would mix a batch's frames, so "
    "each frame is scored alone. To score batches, train it with track_running_stats=True"
)

type BatchFunction = Callable[[Any], Any]


@dataclasses.dataclass
class BatchLimits:
    """What runners have learned about the batches that one executor can score."""

    max_size: int = sys.maxsize
    fastest_size: int = sys.maxsize
    single_frame_error: SingleFrameRequiredError | None = None  # The cause of a `max_size` of 1.
    stacks_single_frames: bool = False


class ShardRunner:
    """Feeds batches of `pool` through `executor` and `reducer` into `accumulator`."""

    def __init__(
        self,
        executor: PassExecutor,
        reducer: ScoreReducer,
        pool: Pool,
        accumulator: ScoreAccumulator,
        limits: BatchLimits,
        *,
        infer_kind: Callable[..., str],
        preprocess: BatchFunction | None,
        scans: BatchFunction | None,
        maps: bool,
        prefetch: bool,
    ) -> None:
        self._preprocess, self._get_scans = preprocess, scans
        self._executor, self._limits = executor, limits
        self._reducer, self._pool, self._accumulator = reducer, pool, accumulator
        self._infer_kind, self._keeps_maps = infer_kind, maps
        is_on_model_device = pool.device is not None and pool.device == executor.device
        self._prefetches = prefetch and not is_on_model_device and not pool.uses_global_rng
        self._prefetcher = Prefetcher(None, enabled=False)
        self._seen_frame_ids: set[FrameId] = set()
        self._is_resumed = False
        self._initial_failure_count = 0
        self._first_model_error: Exception | None = None  # Cleared once a frame is scored.
        self._batches_without_variation = self._batches_with_cells = 0
        self._unvaried_data: Any = None  # The latest of those batches.
        self._uses_batch_statistics = any(w.uses_batch_statistics() for w in executor.wrappers)
        if self._uses_batch_statistics:
            limits.max_size = 1
        if self._uses_batch_statistics and isinstance(pool, IndexedPool):
            pool.batch_size = 1  # A frame sliced from a batch may keep that batch's padding.

    def score_shard(self, shard: PoolShard, group: RankGroup, *, progress: bool) -> Scores:
        """Score the unfinished frames of `shard`, exchanging status with `group`."""
        accumulator, device = self._accumulator, self._executor.device
        self._is_resumed = bool(shard.stored_digests)
        with ExitStack() as stack:
            stack.enter_context(self._executor.enter_sampling_mode())
            stack.callback(self._executor.clear_recent_batches)
            if device and device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            self._prefetcher = Prefetcher(device, enabled=self._prefetches)
            stack.callback(self._prefetcher.close)
            total = None if shard.requested_positions is None else len(shard.requested_positions)
            bar: Any = make_progress_bar(
                None, "scoring", unit="frame", total=total, disable=not progress or group.rank > 0
            )
            stack.enter_context(bar)
            try:
                self._score_batches(shard, group, bar)
            except BaseException:
                with suppress(Exception):  # Another bad frame, or an unusable device.
                    accumulator.fetch_results()
                raise
            finally:
                if not self._batches_without_variation:
                    accumulator.save_results(force=True)
            if total is not None:
                bar.update(total - bar.n)
        return accumulator.get_scores()

    def raise_first_model_error(self) -> None:
        """Raise the first error of a model that has scored no frame, if there is one."""
        if self._first_model_error:
            raise self._first_model_error

    def _score_batches(self, shard: PoolShard, group: RankGroup, bar: Any) -> None:
        accumulator, pool = self._accumulator, self._pool
        tasks = (functools.partial(self._load_batch, task) for task in pool.iterate_tasks(shard))
        retryable = isinstance(pool, IndexedPool) and not pool.uses_workers
        for batch in self._prefetcher.run_tasks(tasks, retryable=retryable):
            accumulator.input_digests.update(batch.digests)
            accumulator.reused_positions += batch.reused_positions
            self._score_batch(batch)
            loaded_count = accumulator.frame_count + len(accumulator.reused_positions)
            if accumulator.is_fetch_due():
                accumulator.fetch_results()
                if not self._batches_without_variation:
                    accumulator.save_results()
                group.poll_status(loaded_count)
            bar.update(loaded_count + group.remote_frame_count - bar.n)
        accumulator.fetch_results()
        if self._batches_without_variation:
            raise self._create_no_variation_error()
        if self._batches_with_cells:
            self._executor.wrappers[0].reject_uncalled_modules()

    def _load_batch(self, task: LoadTask) -> PoolBatch | None:
        if (batch := task()) is None:
            return None
        pinned = pin_batch(batch.data, self._executor.device)
        return batch if pinned is batch.data else dataclasses.replace(batch, data=pinned)

    def _score_batch(self, batch: PoolBatch) -> None:
        if batch.positions and (self._is_faster_split(batch) or not self._try_score_batch(batch)):
            for half in self._split_batch(batch):
                self._score_batch(half)
        for position, failure in batch.read_failures.items():
            (frame_id,) = self._accumulator.get_ids([position])
            if self._pool.ids is None and (self._accumulator.skip_errors or self._seen_frame_ids):
                frame_id = format_placeholder_id(position)
            reason = f"cannot be read: {failure.cause}"
            self._accumulator.record_failure(frame_id, reason, failure.traceback)

    def _is_faster_split(self, batch: PoolBatch) -> bool:
        """Return whether to split `batch` for speed.

        Only stacked images are split, because other batches may hold frame indices.
        """
        if len(batch.positions) <= self._limits.fastest_size:
            return False
        return getattr(get_model_input(batch.data), "ndim", 0) == 4 and _is_sliceable(batch)

    def _try_score_batch(self, batch: PoolBatch) -> bool:
        """Score `batch`. Return False if it must be split, to fit memory or isolate a failure."""
        frame_count, ids = len(batch.positions), self._get_batch_ids(batch)
        if frame_count > self._limits.max_size:
            return False
        try:
            batch_scores = self._reduce_batch(batch)
        except SingleFrameRequiredError as error:
            self._limits.single_frame_error = error.with_traceback(None)
            self._limits.max_size = 1
            return False
        except Exception as error:
            if is_out_of_memory(error) and frame_count > 1:
                self._limits.max_size = (frame_count + 1) // 2
                return False
            self._add_error_notes(error, batch, ids)
            is_skippable = self._accumulator.skip_errors and is_raised_by_model(error)
            if not (is_skippable and self._can_isolate_frames(batch)):
                raise
            self._executor.reset_plans()  # The batch's error has ruled out the fast ones.
            if frame_count == 1:
                self._skip_frame(ids[0], error)
            return frame_count == 1
        self._first_model_error = None
        self._update_fastest_batch_size(frame_count)
        self._check_variation(batch)
        self._batches_with_cells += self._reducer.last_batch_had_cells
        if self._batches_with_cells == _MAX_BATCHES_WITHOUT_VARIATION:
            self._executor.wrappers[0].reject_uncalled_modules()
        if self._seen_frame_ids or (self._pool.ids is None and ids != batch.positions):
            repeated_ids = self._seen_frame_ids.intersection(ids)
            validate_unique_ids([*ids, *repeated_ids], "frame_id", IDS_HINT)
            self._seen_frame_ids.update(ids)
        self._accumulator.settings = {"kind": self._reducer.kind}
        self._accumulator.add_batch(batch.positions, ids, batch_scores, self._executor.plan_name)
        return True

    def _reduce_batch(self, batch: PoolBatch) -> BatchScores:
        reduce_data = functools.partial(self._reduce_data, frame_count=len(batch.positions))
        try:
            return reduce_data(
                stack_single_frame(batch.data) if self._limits.stacks_single_frames else batch.data
            )
        except (TypeError, AttributeError) as error:
            if not self._pool.has_single_frame_lists or self._accumulator.frame_count:
                raise
            # A model that takes no list can still score scans of any length, one at a time.
            self._executor.reset_plans()
            with suppress(Exception):
                batch_scores = reduce_data(stack_single_frame(batch.data))
                self._limits.stacks_single_frames = True
                return batch_scores
            raise error

    def _reduce_data(self, data: Any, frame_count: int) -> BatchScores:
        executor, reducer = self._executor, self._reducer
        data = move_to_device(data, executor.device)
        scans = self._get_scans(data) if self._get_scans else None
        data = self._preprocess(data) if self._preprocess else data
        row_frames = find_row_frames(data, self._pool.batch_format)
        reduce_passes = functools.partial(
            reducer.reduce_passes,
            batch=data,
            frame_count=frame_count,
            row_frames=row_frames,
            infer_kind=functools.partial(self._infer_kind, executor.wrappers[0], data),
            maps=self._keeps_maps,
            scans=scans,
        )
        batch_scores = executor.reduce(data, reduce_passes, frame_count, row_frames)
        if reducer.needs_cell_features and executor.request_cell_features():
            batch_scores = executor.reduce(data, reduce_passes, frame_count, row_frames)
        executor.wrappers[0].validate_outputs(data)
        return batch_scores

    def _add_error_notes(self, error: Exception, batch: PoolBatch, ids: list[FrameId]) -> None:
        error.add_note(f"while scoring frames {ids[:8]}{' and more' if len(ids) > 8 else ''}")
        if isinstance(error, TypeError | AttributeError):
            error.add_note(f"The batch is {describe_tree(batch.data)}. {_CALL_HINT}")
        if self._uses_batch_statistics and is_raised_by_model(error):
            error.add_note(_BATCH_NORM_HINT)

    def _update_fastest_batch_size(self, frame_count: int) -> None:
        byte_count = self._executor.max_activation_bytes
        if byte_count > _MAX_CPU_ACTIVATION_BYTES and self._executor.device == torch.device("cpu"):
            self._limits.fastest_size = max(
                1, frame_count * _MAX_CPU_ACTIVATION_BYTES // byte_count
            )

    def _check_variation(self, batch: PoolBatch) -> None:
        """Raise if all passes have agreed on too many batches."""
        if self._reducer.options.required_varying_fields <= self._executor.varying_fields:
            self._batches_without_variation, self._unvaried_data = 0, None
        elif self._reducer.last_batch_had_cells:
            self._batches_without_variation += 1
            data = (
                stack_single_frame(batch.data) if self._limits.stacks_single_frames else batch.data
            )
            self._unvaried_data = move_to_device(data, self._executor.device)
            if self._batches_without_variation == _MAX_BATCHES_WITHOUT_VARIATION:
                raise self._create_no_variation_error()

    def _can_isolate_frames(self, batch: PoolBatch) -> bool:
        if len(batch.positions) == 1 or isinstance(self._pool, IndexedPool):
            return True
        return _is_sliceable(batch)

    def _skip_frame(self, frame_id: FrameId, error: Exception) -> None:
        if self._executor.device and self._executor.device.type == "cuda":
            torch.cuda.synchronize()  # Raises if `error` has left the GPU unusable.
        if not self._accumulator.frame_count and not self._is_resumed:
            traceback.clear_frames(error.__traceback__)  # They hold the pass's tensors.
            self._first_model_error = self._first_model_error or error
            self._initial_failure_count += 1
            if self._initial_failure_count == _MAX_INITIAL_FAILURES:
                raise self._first_model_error
        reason = f"the model raised {type(error).__name__}: {error}"
        self._accumulator.record_failure(frame_id, reason)

    def _get_batch_ids(self, batch: PoolBatch) -> list[FrameId]:
        if self._pool.ids is None:
            ids = self._pool.batch_format.get_ids(get_model_input(batch.data))
            if ids is not None and len(ids) == len(batch.positions):
                return convert_ids(ids)
        return self._accumulator.get_ids(batch.positions)

    def _split_batch(self, batch: PoolBatch) -> list[PoolBatch]:
        """Split `batch` in two by slicing its fields, or else by reloading each half."""
        frame_count = len(batch.positions)
        middle = (frame_count + 1) // 2
        halves = slice(middle), slice(middle, None)
        with suppress(LookupError):
            return [
                PoolBatch(batch.positions[half], slice_batch(batch.data, frame_count, half))
                for half in halves
            ]
        if isinstance(self._pool, IndexedPool):
            tasks = [functools.partial(self._pool.load_batch, batch.positions[h]) for h in halves]
            return [self._prefetcher.run_task(task) for task in tasks]
        if self._limits.single_frame_error:
            with suppress(LookupError):
                frames = split_frames(batch.data, frame_count, self._pool.batch_format)
                return [PoolBatch([p], f) for p, f in zip(batch.positions, frames, strict=True)]
        problem = (
            "cannot be split because its frames are concatenated; pass smaller batches, or a "
            "Dataset or DataLoader"
        )
        if error := self._limits.single_frame_error:
            raise ValueError(f"{error}, and a batch of {frame_count} frames {problem}")
        if self._uses_batch_statistics:
            raise ValueError(f"a batch of {frame_count} frames {problem}. {_BATCH_NORM_HINT}")
        raise torch.OutOfMemoryError(
            f"a batch of {frame_count} frames does not fit in memory, and {problem}"
        )

    def _create_no_variation_error(self) -> ValueError:
        constant_fields = (
            self._reducer.options.required_varying_fields - self._executor.varying_fields
        )
        fields = " or ".join(sorted(constant_fields))
        if self._executor.is_ensemble:
            return ValueError(
                f"the ensemble's members give the same {fields}; use different weights"
            )
        data = self._preprocess(self._unvaried_data) if self._preprocess else self._unvaried_data
        layer_name = suggest_dropout_module(self._executor, data, constant_fields)
        return ValueError(
            f"no active dropout reaches the model's {fields}, so all passes agree. Add dropout for "
            f"this call, as in dropout={{{layer_name!r}: 0.2}}, or pass a list of models as an "
            "ensemble, or use score='entropy'. Dropout is not detected inside TorchScript"
        )


def _is_sliceable(batch: PoolBatch) -> bool:
    try:
        slice_batch(batch.data, len(batch.positions), slice(0))
    except LookupError:
        return False
    return True
