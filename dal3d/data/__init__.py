"""Point-cloud readers, frames and data sets."""

from dal3d.data.annotation import AnnotatedFrame, Annotation, LabelOrigin
from dal3d.data.boxes import Boxes
from dal3d.data.calibration import Calibration, read_calibration
from dal3d.data.camera import Camera
from dal3d.data.dataset import FrameDataset, open_dataset
from dal3d.data.formats import read_points, read_scan
from dal3d.data.frame import Frame
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.label_files.kitti import read_kitti_boxes
from dal3d.data.object_frames import single_objects
from dal3d.data.openpcdet_writer import OpenPcdetWriter
from dal3d.data.region import Region
from dal3d.data.scan import Scan
from dal3d.data.scan_ref import ScanRef
from dal3d.data.sensor.description import SENSORS, Sensor, SensorMismatchError
from dal3d.data.simulation import simulate

__all__ = [
    "SENSORS",
    "AnnotatedFrame",
    "Annotation",
    "Boxes",
    "Calibration",
    "Camera",
    "Frame",
    "FrameDataset",
    "FrameSequence",
    "LabelOrigin",
    "OpenPcdetWriter",
    "Region",
    "Scan",
    "ScanRef",
    "Sensor",
    "SensorMismatchError",
    "open_dataset",
    "read_calibration",
    "read_kitti_boxes",
    "read_points",
    "read_scan",
    "simulate",
    "single_objects",
]
