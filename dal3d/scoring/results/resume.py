"""The `out` directory of `score_pool`, from which a killed run resumes.

settings.json           the fingerprint that a resumed run must match
parts/*.safetensors     finished frames; each file is written atomically
scores.safetensors      the result, also as scores.csv
screening/              with a budget, the same for the few passes that all frames get
"""

import json
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dal3d.common.atomic_io import remove_directory_atomically, write_atomically
from dal3d.common.hashing import compute_digest, describe_differences
from dal3d.common.paths import PathLike, check_format_version
from dal3d.scoring.results.safetensors_format import FORMAT_VERSION
from dal3d.scoring.results.scores import Scores, get_frame_positions, merge_scores

_SETTINGS_FILE = "settings.json"
_PARTS_DIRECTORY = "parts"
_SCREENING_DIRECTORY = "screening"
_RESULT_FILE = "scores.safetensors"
_CSV_FILE = "scores.csv"


class SettingsMismatchError(ValueError):
    """A directory holds scores with another fingerprint. `reason` omits the option and path."""

    reason: str


class ResumeDirectory:
    """Stores the scores of one fingerprint at `path`, and rejects runs with any other."""

    rejects_other_pools = True  # Whether to compare a few samples of a pool without ids.

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        # Whether the run has a budget. `load_finished` clears it if an earlier run had none, so
        # that the directory gives the picks that it would have given.
        self.is_screened = False
        self._stored_result: Scores | None = None  # Set if the directory holds nothing newer.

    def load_finished(self, fingerprint: dict[str, Any], sample_digests: dict[str, str]) -> Scores:
        """Check that earlier runs had the same inputs, and return the frames that they scored.

        Args:
            fingerprint: JSON values that must equal the stored ones. A new directory stores them.
            sample_digests: Digests by pool position, which must match for frames that have a score.
        """
        stored_digests = self._claim_directory(fingerprint)
        parts = sorted((self.path / _PARTS_DIRECTORY).glob("*.safetensors"), reverse=True)
        # The newest come first, and replace the scores of frames that have changed since.
        stored = [Scores.load(path) for path in [*parts, *self.path.glob(_RESULT_FILE)]]
        self._stored_result = stored[0] if stored and not parts else None
        scores = merge_scores([_drop_screened(part, fingerprint["passes"]) for part in stored])
        for position, digest in sample_digests.items():
            # A frame without a score may have been repaired since.
            is_scored = int(position) in get_frame_positions(scores)
            if is_scored and stored_digests.get(position, digest) != digest:
                raise self._create_mismatch_error(
                    f"pool: the sample at position {position} differs"
                )
        if stored_digests | sample_digests != stored_digests:
            self._write_settings(fingerprint, stored_digests | sample_digests)
        scores.failed.clear()  # Skipped frames are retried.
        return scores

    def get_screening_directory(self) -> "ResumeDirectory":
        """Return the directory for the scores that screen the pool; call `load_finished` first."""
        directory = ResumeDirectory(self.path / _SCREENING_DIRECTORY)
        directory.rejects_other_pools = False  # This directory has compared the samples.
        return directory

    def save_part(self, part: Scores) -> None:
        """Write `part`, some finished frames, to a new file."""
        part.save(self.path / _PARTS_DIRECTORY / f"{time.time_ns()}-{uuid.uuid4().hex}.safetensors")

    def save_result(self, scores: Scores) -> None:
        """Write the final `scores` and delete the parts, including any that a kill truncated."""
        csv_path, stored = self.path / _CSV_FILE, self._stored_result
        if stored is None or not csv_path.exists() or not _are_equal(stored, scores):
            csv_path.unlink(missing_ok=True)  # A kill must not leave it beside a newer result.
            scores.save(self.path / _RESULT_FILE)
            scores.to_csv(csv_path)
        for part in (self.path / _PARTS_DIRECTORY).glob("*.safetensors*"):
            part.unlink(missing_ok=True)

    def release_if_empty(self) -> None:
        """Delete the fingerprint if nothing was scored, so a corrected call can use the path."""
        with suppress(OSError):
            (self.path / _SCREENING_DIRECTORY).rmdir()
        if not self._list_results():
            (self.path / _SETTINGS_FILE).unlink(missing_ok=True)

    def _list_results(self) -> list[str]:
        names = _PARTS_DIRECTORY, _RESULT_FILE, _CSV_FILE, _SCREENING_DIRECTORY
        return [name for name in names if (self.path / name).exists()]

    def _claim_directory(self, fingerprint: dict[str, Any]) -> dict[str, str]:
        """Store `fingerprint`, or compare it with the stored one; return the stored digests."""
        path = self.path / _SETTINGS_FILE
        if not path.exists():
            if results := self._list_results():
                raise ValueError(
                    f"out={self.path} has {results} but no {_SETTINGS_FILE}, so it cannot be "
                    "resumed; choose a new directory"
                )
            self._write_settings(fingerprint, {})
        try:
            stored = json.loads(path.read_bytes())
            version, stored_fingerprint = int(stored["version"]), dict(stored["settings"])
            sample_digests = dict(stored.get("samples", {}))
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"{path} was not written by dal3d; choose a new directory") from None
        check_format_version(path, version, FORMAT_VERSION)
        if differences := describe_differences(stored_fingerprint, fingerprint):
            raise self._create_mismatch_error(differences)
        was_screened = bool(stored.get("screened"))
        self.is_screened &= was_screened
        if was_screened != self.is_screened:
            self._write_settings(fingerprint, sample_digests)
        return sample_digests

    def _write_settings(self, fingerprint: dict[str, Any], sample_digests: dict[str, str]) -> None:
        content = {"version": FORMAT_VERSION, "settings": fingerprint, "samples": sample_digests}
        content |= {"screened": True} if self.is_screened else {}
        with write_atomically(self.path / _SETTINGS_FILE) as temporary:
            temporary.write_text(json.dumps(content, indent=2), encoding="utf-8")

    def _create_mismatch_error(self, differences: str) -> SettingsMismatchError:
        reason = (
            f"holds scores made with other settings ({differences}); "
            "choose a new directory, or delete this one"
        )
        error = SettingsMismatchError(f"out={self.path} {reason}")
        error.reason = reason
        return error


class TemporaryResumeDirectory(ResumeDirectory):
    """Keeps unfinished runs until their result is stored elsewhere.

    Each fingerprint has its own directory under `root`, so a mistyped option loses no work.
    """

    rejects_other_pools = False

    def __init__(self, root: PathLike) -> None:
        super().__init__(root)
        self.root = Path(root)

    def load_finished(self, fingerprint: dict[str, Any], sample_digests: dict[str, str]) -> Scores:
        self.path = self.root / f"run-{compute_digest([json.dumps(fingerprint, sort_keys=True)])}"
        return super().load_finished(fingerprint, sample_digests)

    def save_result(self, scores: Scores) -> None:
        """Write nothing, since the parts already hold `scores`."""
        self.release_if_empty()

    def release_if_empty(self) -> None:
        super().release_if_empty()
        with suppress(OSError):
            self.path.rmdir()
            self.root.rmdir()

    def remove(self) -> None:
        """Delete all runs, and `root` if it is then empty."""
        for run_directory in self.root.glob("run-" + "[0-9a-f]" * 16):
            with suppress(OSError):
                remove_directory_atomically(run_directory)
        with suppress(OSError):
            self.root.rmdir()


def _drop_screened(scores: Scores, pass_count: int) -> Scores:
    """Return the frames of `scores` that had all `pass_count` passes."""
    counts = scores.get_frame_scores().pass_counts
    return scores if counts is None else scores.take_frames((counts == pass_count).nonzero()[:, 0])


def _are_equal(stored: Scores, scores: Scores) -> bool:
    """Return whether saving `scores` would repeat `stored`, from a run with the same fingerprint.

    Equal input digests imply equal regions and maps.
    """
    first, second = stored.get_frame_scores(), scores.get_frame_scores()
    tables = first.to_columns(), second.to_columns()
    return (
        all(getattr(first, n) == getattr(second, n) for n in ("ids", "drives", "input_digests"))
        and None not in (second.input_digests or [None])
        and (stored.failed, stored.settings) == (scores.failed, scores.settings)
        and tables[0].keys() == tables[1].keys()
        and all(
            torch.equal(t.nan_to_num(), tables[1][n].nan_to_num()) for n, t in tables[0].items()
        )
    )
