"""Running a study: every strategy with every seed, in one process or several."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dal3d.common.atomic_io import remove_directory_atomically
from dal3d.common.config import validate_choice
from dal3d.common.formatting import format_count
from dal3d.common.hashing import to_json_value
from dal3d.common.paths import PathLike
from dal3d.data.frame_sequence import FrameSequence
from dal3d.learners import choose_device
from dal3d.loop.config import QueryConfig, validate_counts
from dal3d.loop.data_source import DataConfig, compute_data_fingerprint, compute_labels_digest
from dal3d.loop.leakage import GAP_FRAMES
from dal3d.loop.loop import Loop
from dal3d.loop.oracle import GroundTruthOracle
from dal3d.loop.splits import exclude_copies
from dal3d.loop.storage.schema import RoundRecord, RunRecord
from dal3d.loop.storage.writer import LockBusyError, Store
from dal3d.loop.stored_settings import diff_settings, get_non_default_fields
from dal3d.loop.study.config import Study
from dal3d.loop.study.results import Results
from dal3d.loop.study.stored_learners import resolve_learners
from dal3d.loop.study.workers import run_in_processes


def run_study(
    study: Study,
    folder: PathLike,
    *,
    seeds: Iterable[int] | None = None,
    jobs: int = 1,
    device: str | torch.device | None = None,
    progress: bool = True,
    setup: Callable[[], None] | None = None,
) -> Results:
    """Run or resume `study` in the results directory `folder`, and open its results.

    Concurrent calls may share the directory; each waits for the seeds that the others hold.

    seeds: the subset of the study's seeds to run; by default all.
    jobs: if above 1, the number of single-threaded worker processes, each running a seed at a time.
    setup: called first in each worker process.
    """
    validate_counts(jobs=jobs)
    requested_seeds = list(study.seeds if seeds is None else dict.fromkeys(seeds))
    for seed in requested_seeds:
        validate_choice("seed", str(seed), list(map(str, study.seeds)))
    device = choose_device(device)
    if (
        study.data.simulate is None
        and not (path := study.data.get_directory(Path(folder))).exists()
    ):
        raise FileNotFoundError(f"{path}: no such directory; change [data] folder, or pass --data")
    show_bars = progress and jobs == 1 and sys.stderr.isatty()
    with Store(folder) as store:
        data = study.data.with_stored_label_map(store.get_note("source"))
        study = dataclasses.replace(study, data=data)
        runner = _SeedRunner(study, store.directory, device, progress, show_bars)
        with store.lock("study"):
            _prepare_data(store, study.data, progress)
            runner.study = study = resolve_learners(study, store, runner.oracle.frames, progress)
            runner.pinned_notes = _register_study(store, study, runner.oracle.frames, progress)
        unfinished_seeds = {
            run.seed
            for run in store.get_runs()
            if run.name in study.loop_configs
            and run.seed in study.get_seeds(run.name)
            and not run.stopped
        }
    pending = [seed for seed in requested_seeds if seed in unfinished_seeds]
    if jobs > 1 and len(pending) > 1:
        task = dataclasses.replace(runner)  # Omits the cached oracle, which is not pickled.
        pending = run_in_processes(task, pending, jobs, study.loop_configs.values(), setup)
    else:
        pending = [seed for seed in pending if not runner(seed)]
    for seed in pending:
        runner.log(f"Another process has seed {seed}; waiting for it.")
        runner(seed, wait=True)
    return Results(folder)


def _prepare_data(store: Store, data: DataConfig, progress: bool) -> None:
    if store.get_note("study") is None and store.get_runs():
        raise FileExistsError(
            f"{store.directory} holds a campaign or another loop; choose a new or empty directory"
        )
    stored = store.get_note("source") or {}
    is_stale = data.folder is None and stored.get("simulate") != to_json_value(data.simulate)
    if is_stale and store.clear_if_unused() and data.get_directory(store.directory).exists():
        remove_directory_atomically(data.get_directory(store.directory))
    data.prepare(store.directory, progress)


def _register_study(
    store: Store, study: Study, frames: FrameSequence, progress: bool
) -> dict[str, Any]:
    """Add `frames` and the runs of `study` to `store`, and return the notes that were pinned."""
    measure = study.measure
    pinned_notes = {
        "data": compute_data_fingerprint(frames),
        "set of labels": {"checksum": compute_labels_digest(frames, progress)},
        "split": get_non_default_fields(study.split, "split") | {"on": measure.on},
    }
    if any(store.get_note(name) not in (None, note) for name, note in pinned_notes.items()):
        store.clear_if_unused()
    get_ids = functools.cache(lambda split: study.data.open_frames(store.directory, split).ids)
    known_seeds = {run.seed for run in store.get_runs()}
    stored_note = store.get_note("study")
    redraw_folds = stored_note is None or stored_note.get("redraw_folds", False)
    held_out_by_seed = {
        seed: study.split.assign_held_out(frames, seed, measure.on, get_ids, redraw_folds)
        for seed in study.seeds
        if seed not in known_seeds
    }
    if held_out_by_seed:
        exclude_copies(frames, held_out_by_seed.values(), GAP_FRAMES * (study.split.by == "drive"))
    if any(len(held_out) == len(frames) for held_out in held_out_by_seed.values()):
        raise ValueError(
            "[split] leaves only copies of held-out scans for the pool; remove the duplicate drives"
        )
    with store.transaction():
        for name, note in pinned_notes.items():
            store.pin_note(name, note)
        store.add_frames(frames)
        for seed, held_out in held_out_by_seed.items():
            store.add_held_out(seed, held_out)
        stop = dataclasses.asdict(study.stop) | {"full": measure.full}
        if study.stop.target is not None:
            stop |= {"metric": measure.metric, "sign": measure.sign}
        for name, config in study.loop_configs.items():
            settings = config.to_settings()
            _check_stored_runs(store, name, config.query, settings)
            sizes = {"sizes": [config.query.size, config.query.growth]}  # They affect stop.budget.
            for seed in study.get_seeds(name):
                store.add_run(name, seed, settings, stop | sizes)
        store.set_note("source", dataclasses.asdict(study.data))
        store.set_note("simulated", study.data.is_simulated(store.directory))
        baselines = {name: study.get_baseline(name) for name in study.loop_configs}
        study_note = {
            "baselines": baselines,
            "seeds": study.seeds,
            "seed_counts": study.seed_counts,
            "redraw_folds": redraw_folds,
            "measure": dataclasses.asdict(measure),
        }
        store.set_note("study", study_note)
    return pinned_notes


def _check_stored_runs(
    store: Store, name: str, query: QueryConfig, settings: dict[str, Any]
) -> None:
    """Check the batch sizes of the stored runs of `name` against `query`.

    A run with other `settings` that failed before its first query is deleted instead.
    """
    for run in store.get_runs():
        if run.name != name:
            continue
        batches = store.get_batches(run)[1:]
        if diff_settings(run.settings, settings):
            if not batches and not run.stopped:
                with store.lock_seed(run.seed):
                    store.delete_run(run)
            continue
        for batch, previous_round in zip(batches, store.rounds(run), strict=False):
            size = query.get_budget(batch.number, getattr(previous_round, query.cost))
            if size != batch.budget:
                difference = f"the size of query {batch.number}: {batch.budget} there, {size} here"
                raise store.make_mismatch_error(name, difference)


@dataclass
class _SeedRunner:
    """Runs all strategies of one seed per call. Each process opens the data once."""

    study: Study
    directory: Path
    device: torch.device
    progress: bool
    show_bars: bool
    pinned_notes: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def oracle(self) -> GroundTruthOracle:
        return GroundTruthOracle(self.study.data.open_frames(self.directory))

    def __call__(self, seed: int, wait: bool = False) -> bool:
        """Run `seed`. Unless `wait`, return False if another process holds its lock."""
        with Store(self.directory) as store:
            try:
                with store.lock_seed(seed, wait=wait):
                    for run in self._get_verified_runs(store, seed):
                        if not run.stopped:
                            self._run_strategy(store, run)
            except LockBusyError:
                return False
        return True

    def _get_verified_runs(self, store: Store, seed: int) -> list[RunRecord]:
        """Return the runs of `seed`, unless another study replaced them before it was locked."""
        configs = self.study.loop_configs
        with store.transaction():
            for name, note in self.pinned_notes.items():
                store.pin_note(name, note)
            runs = [store.run(name, seed) for name in configs if seed in self.study.get_seeds(name)]
        for run in runs:
            if differences := diff_settings(run.settings, configs[run.name].to_settings()):
                raise store.make_mismatch_error(run.name, differences)
        return runs

    def _run_strategy(self, store: Store, run: RunRecord) -> None:
        study, oracle = self.study, self.oracle
        measure, target, config = study.measure, study.stop.target, study.loop_configs[run.name]
        options: dict[str, Any] = {"device": self.device, "progress": self.show_bars}
        loop = Loop(store, run, config, oracle.frames, oracle, measure_on=measure.on, **options)
        start_time = time.monotonic()

        def is_target_reached(record: RoundRecord) -> bool:
            sign = measure.with_resolved_name(record.metrics).sign
            value = measure.get_value(record.metrics)
            return target is not None and sign * (value - target) >= 0

        def log_round(record: RoundRecord) -> None:
            nonlocal start_time
            step = "whole pool" if record.number < 0 else f"round {record.number}"
            cost = format_count(record.frames, study.data.unit.removesuffix("s"))
            cost += f", {record.boxes:,} boxes" * (record.boxes not in (0, record.frames))
            if config.query.cost not in ("frames", "boxes"):
                cost += f", {getattr(record, config.query.cost):,} {config.query.cost}"
            value = (
                f"{measure.resolve_name(record.metrics)} {measure.get_value(record.metrics):.3f}"
            )
            seconds, start_time = time.monotonic() - start_time, time.monotonic()
            self.log(f"seed {run.seed}, {run.name}, {step}: {cost}, {value} ({seconds:.1f} s)")

        try:
            stop_reason = loop.run_until(study.stop, is_target_reached, log_round)
        except (ValueError, TypeError) as error:
            error.add_note(f"(strategy {run.name}, seed {run.seed})")
            raise
        if not store.rounds(run):
            raise ValueError("[start] found no frame of the learner's classes in the pool")
        full = loop.train_full_model() if measure.full else None
        if full and not any(other.full == full for other in store.get_runs()):
            log_round(full)
        store.finish_run(run, stop_reason, full)

    def log(self, text: str) -> None:
        if self.progress:  # A single write keeps the lines of parallel jobs intact.
            print(text + "\n", end="", file=sys.stderr, flush=True)
