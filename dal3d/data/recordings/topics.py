"""The choice of a recording's LiDAR topic."""

import re

from dal3d.data.recordings.recording import Recording
from dal3d.data.recordings.storage.base import POINT_CLOUD, Topic

_is_radar_name = re.compile(
    r"radar|mmwave|\bars_?\d|umrr|smartmicro|oculii|navtech|sonar", re.I
).search
_is_radar_field = re.compile(r"rcs|snr|doppler|velocity|speed|range_rate|^v[xr]?(_|$)", re.I).search
_is_packet_type = re.compile(
    r"packet|(velodyne|pandar|rslidar|robosense|lslidar)\w*scan|livox\w*/custommsg", re.I
).search
# An FMCW LiDAR measures velocity too, but has more points than any radar.
_MAX_RADAR_POINTS = 10_000


class NoLidarTopicError(ValueError):
    """A recording has no point clouds to use. In a tree, other recordings may have."""


class TopicSelector:
    """Finds the topic `requested`, or else the only LiDAR topic, in each recording of a tree."""

    def __init__(self, requested: str | None) -> None:
        self._requested = requested
        self._is_radar: dict[Topic, bool] = {}

    def select_topic(self, recording: Recording) -> Topic:
        """Return the topic. Raise NoLidarTopicError if none fits, and ValueError if several do."""
        clouds = recording.find_topics(POINT_CLOUD)
        if self._requested is None:
            matches = [topic for topic in clouds if not self._test_radar(recording, topic)]
        else:
            matches = [t for t in clouds if t.name.strip("/") == self._requested.strip("/")]
        if len(matches) > 1:
            raise ValueError(
                f"{recording.name}: has {len(matches)} LiDAR topics: {_join_names(matches)}; "
                "choose one with --topic, or topic= in Python"
            )
        if matches:
            return matches[0]
        state = "is truncated; " if recording.is_truncated else ""
        raise NoLidarTopicError(f"{recording.name}: {state}{self._explain_absence(recording)}")

    def _explain_absence(self, recording: Recording) -> str:
        clouds = recording.find_topics(POINT_CLOUD)
        if clouds and self._requested is not None:
            return f"topic must be one of {_join_names(clouds)}, got {self._requested!r}"
        if packets := [topic for topic in recording.topics if _is_packet_type(topic.type)]:
            return (
                f"has raw packets ({_join_names(packets)}, of type {packets[0].type}) but no LiDAR "
                "PointCloud2; replay it through the sensor's ROS driver and record the point clouds"
            )
        if clouds:
            return (
                f"has only radar point clouds: {_join_names(clouds)}; "
                "to use one, name it with --topic, or topic= in Python"
            )
        return f"expected a PointCloud2 topic, got {_join_names(recording.topics) or 'no messages'}"

    def _test_radar(self, recording: Recording, topic: Topic) -> bool:
        """Test the name of `topic`, then the frame and field names of its first cloud in a tree."""
        if _is_radar_name(topic.name):
            return True
        if topic not in self._is_radar:
            (cloud,) = next(recording.find_first_messages(topic)).read()
            self._is_radar[topic] = bool(_is_radar_name(cloud.header.frame_id)) or (
                cloud.width * cloud.height <= _MAX_RADAR_POINTS
                and any(_is_radar_field(field.name) for field in cloud.fields)
            )
        return self._is_radar[topic]


def _join_names(topics: list[Topic]) -> str:
    return ", ".join(topic.name for topic in topics[:20]) + (", ..." if topics[20:] else "")
