"""References to scans, wherever they are stored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from dal3d.common.hashing import compute_file_digest
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.formats import read_scan
from dal3d.data.scan import Scan

_compute_cached_digest = cache_by_file_version(compute_file_digest)


@dataclass(frozen=True)
class ScanRef(ABC):
    """One scan in the file `path`, which may contain many. `str` describes it in messages.

    References are hashable and can be pickled. Equal references read the same scan.
    """

    path: Path

    @abstractmethod
    def read(self) -> Scan:
        """Read the scan into new tensors."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Hash all of the scan's stored bytes. A copy or a link has the same fingerprint."""

    @property
    def stem(self) -> str:
        """The name, without a suffix, of files that accompany the scan."""
        return self.path.stem

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class ScanFile(ScanRef):
    """A scan that is a whole file. `columns` is as in `read_scan`."""

    columns: int | None = None

    def read(self) -> Scan:
        return read_scan(self.path, columns=self.columns)

    def compute_fingerprint(self) -> str:
        return _compute_cached_digest(self.path)
