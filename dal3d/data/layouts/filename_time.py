"""Time stamps in the names of scan files."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise

# Unix time from 2008 to 2065: seconds with a fraction, or a count of milli-, micro- or nanoseconds.
_UNIX_TIME = re.compile(
    r"(?<!\d)((?:1[2-9]|2\d)\d{8})(?:\.(\d+)|[-_]?((?:\d{3}){1,3}))?(?!\d)", flags=re.ASCII
)
_CALENDAR_TIME = re.compile(
    r"(?<!\d)(20\d\d)[-_]?(\d\d)[-_]?(\d\d)[-_T ]?(\d\d)[-_:.]?(\d\d)[-_:.]?(\d\d)"
    r"(?:\.(\d+)|[-_]?((?:\d{3}){1,3}))?(?!\d)",
    flags=re.ASCII,
)
# A shorter interval is a counter after the start time of a drive, or a serial number.
_MIN_SCAN_INTERVAL = 0.005


def parse_filename_time(name: str) -> float | None:
    """Return the last time stamp in `name` as Unix time. A calendar time is read as UTC."""
    if matches := _UNIX_TIME.findall(name):
        seconds, decimals, subseconds = matches[-1]
        return float(f"{seconds}.{decimals or subseconds}")
    for *fields, decimals, subseconds in reversed(_CALENDAR_TIME.findall(name)):
        with suppress(ValueError):
            year, month, day, hour, minute, second = map(int, fields)
            time = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
            return time.timestamp() + float(f"0.{decimals or subseconds}")
    return None


def has_filename_times(names: list[str]) -> bool:
    """Test whether a sample of the sorted `names` has time stamps that are plausible for scans."""
    stride = len(names) // 64 + 1
    times = [parse_filename_time(name) for name in names[::stride]]
    known = sorted(time for time in times if time is not None)
    if not known or len(known) < len(times):
        return False
    intervals = sorted(later - earlier for earlier, later in pairwise(known))
    return not intervals or intervals[len(intervals) // 2] >= _MIN_SCAN_INTERVAL * stride
