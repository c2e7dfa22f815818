"""One sample of a data set."""

from dataclasses import dataclass
from pathlib import Path

import torch

from dal3d.data.boxes import Boxes
from dal3d.data.calibration import Calibration
from dal3d.data.camera import Camera
from dal3d.data.image_boxes import read_image_boxes
from dal3d.data.scan import Scan
from dal3d.data.scan_ref import ScanFile, ScanRef


@dataclass(frozen=True)
class Frame:
    """A scan with its metadata and labels. A property that the data set lacks is None.

    A frame stores only names and paths. Each property access reads the file and returns new
    tensors, so a list of a million frames stays small and the caller may modify the result.

    id: unique in the data set, and unchanged when its directory moves or grows.
    drive: the recording that contains the frame; "" if unknown.
    path: the file that contains the scan: a scan file, or a recording of many. See `scan_ref`.
    columns: floats per point in a `.bin` file, if the user specified it.
    proposals: the directory with a 2D detector's result file, which has the scan's stem.
    """

    id: str
    drive: str
    path: Path
    columns: int | None = None
    proposals: Path | None = None

    @property
    def scan_ref(self) -> ScanRef:
        """Reads, fingerprints and describes the scan. Creating it reads nothing."""
        return ScanFile(self.path, self.columns)

    @property
    def scan(self) -> Scan:
        """The points and their origin, in one read."""
        return self.scan_ref.read()

    @property
    def scan_key(self) -> tuple[object, ...]:
        """A cache key: frames with equal keys read the same scan while its file is unchanged."""
        return type(self), self.id, self.scan_ref

    @property
    def points(self) -> torch.Tensor:
        """float32 [N, 4]: x, y, z, intensity, in the file's order."""
        return self.scan.points

    @property
    def origin(self) -> torch.Tensor:
        """float64 [3], subtracted from a scan in world coordinates; otherwise zero."""
        return self.scan.origin

    @property
    def time(self) -> float | None:
        """Seconds, comparable within a drive."""
        return None

    @property
    def pose(self) -> torch.Tensor | None:
        """float64 [4, 4], from the LiDAR to the drive's world coordinates, with z up."""
        return None

    @property
    def calibration(self) -> Calibration | None:
        return None

    @property
    def cameras(self) -> tuple[Camera, ...]:
        """The images nearest in time to the scan, one per camera. They are input, not labels."""
        return ()

    @property
    def image_boxes(self) -> torch.Tensor | None:
        """float32 [K, 4]: left, top, right, bottom, in pixels. They are input, and not labels."""
        if self.proposals is None:
            return None
        path = self.proposals / f"{self.scan_ref.stem}.txt"
        if not path.exists():
            raise FileNotFoundError(
                f"{path}: no such file; each frame needs a result file, empty for no detections"
            )
        return torch.from_numpy(read_image_boxes(path))

    @property
    def labelled(self) -> bool:
        """Whether the frame has labels of any kind. Most layouts tell without reading them."""
        return False

    @property
    def partly_labelled(self) -> bool:
        """Whether the frame has point labels that cover only some of its points."""
        return False

    @property
    def point_labels(self) -> torch.Tensor | None:
        """int64 [N]: each point's index in `class_names`; -1 where labels do not cover it."""
        return None

    @property
    def point_instances(self) -> torch.Tensor | None:
        """int64 [N]: each point's instance id within its class; 0 for none."""
        return None

    @property
    def boxes(self) -> Boxes | None:
        """The 3D box labels; empty for a labelled frame with no object."""
        return None

    @property
    def image(self) -> torch.Tensor | None:
        """uint8 [1, H, W], in a data set of images."""
        return None

    @property
    def label(self) -> int | None:
        """The class of the whole sample, in a data set of images."""
        return None
