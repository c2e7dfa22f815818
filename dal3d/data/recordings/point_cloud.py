"""`sensor_msgs/PointCloud2` as a scan."""

from functools import lru_cache
from typing import Any

import numpy as np

from dal3d.data.limits import check_point_count
from dal3d.data.scan import Scan, check_field_names, make_record_dtype

# `PointField.datatype`; the last three are additions of recent ROS 2 releases.
_FIELD_TYPES = dict(
    enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "u1"], 1)
)


def decode_point_cloud(cloud: Any) -> Scan:
    """Decode the deserialised `cloud`. An organised cloud is read row by row, with every point."""
    point_count, row_bytes = cloud.height * cloud.width, cloud.width * cloud.point_step
    check_point_count(point_count, cloud.point_step)
    if not point_count:
        return Scan.from_rows(np.empty((0, 4), np.float32))
    fields = tuple((field.name, field.datatype, field.offset) for field in cloud.fields)
    dtype = _make_point_dtype(fields, cloud.point_step, bool(cloud.is_bigendian))
    data = cloud.data
    # Some drivers leave `row_step` at 0 or at a stale value, so the size of `data` decides.
    if cloud.row_step > row_bytes and len(data) == cloud.height * cloud.row_step:
        data = data.reshape(cloud.height, -1)[:, :row_bytes].ravel()
    if len(data) < point_count * cloud.point_step:
        raise ValueError(
            f"expected {cloud.height} x {cloud.width} points of {cloud.point_step} bytes, "
            f"got {len(data)} bytes"
        )
    return Scan.from_records(np.frombuffer(data, dtype, point_count))


@lru_cache
def _make_point_dtype(
    fields: tuple[tuple[str, int, int], ...], point_step: int, is_big_endian: bool
) -> np.dtype[Any]:
    """Return the dtype of a point. A field with several elements gives its first."""
    columns = [
        (name, np.dtype(_FIELD_TYPES[datatype]).newbyteorder(">" if is_big_endian else "<"), offset)
        for name, datatype, offset in fields
        if name and datatype in _FIELD_TYPES
    ]
    check_field_names([name for name, _, _ in columns])
    for name, dtype, offset in columns:
        if offset + dtype.itemsize > point_step:
            raise ValueError(
                f"expected the field {name[:80]!r} within point_step={point_step}, "
                f"got {dtype.itemsize} bytes at offset {offset}"
            )
    return make_record_dtype(columns, point_step)
