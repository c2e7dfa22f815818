"""The road's geometry and the ego vehicle's motion along it."""

import bisect
import math
from dataclasses import dataclass

import numpy as np

from dal3d.data.scan import Array
from dal3d.data.simulation.districts import DISTRICTS, District

SCAN_RATE_HZ = 10  # Sensor revolutions per second; a tick is one revolution.
VIEW_DISTANCE = 200  # Metres of road, in each direction, that can be visible.
LANE_OFFSET = 1.5  # Metres from the centre line to the middle of a lane

_WARM_UP_TICKS = 30 * SCAN_RATE_HZ  # Before the first scan, so that a drive may begin at a stop
_STOP_TICK_RANGE = (1 * SCAN_RATE_HZ, 8 * SCAN_RATE_HZ)
_ACCELERATION, _BRAKING = 2.0, 3.0
_NEW_DISTRICT_PROBABILITY = 0.2  # Per block.
_MAX_HEADING = 1.0  # Radians, so that the road never crosses itself.


@dataclass(frozen=True)
class RoadBlock:
    """A stretch of road with one curvature and one district."""

    start: int
    end: int
    district: District
    curvature: float
    speed: float


class Route:
    """The road and the motion for `tick_count` ticks. A longer route extends a shorter one.

    A position is a station, in metres along the road, and an offset to the left. `times`,
    `stations` and `speeds` have one entry per tick; index `start_tick` is the first scan.
    """

    start_tick = _WARM_UP_TICKS

    def __init__(self, rng: np.random.Generator, tick_count: int, stopped: float) -> None:
        self._rng, motion_rng = rng.spawn(2)
        self.half_width = rng.uniform(3.5, 4.1)
        self.blocks: list[RoadBlock] = []
        self._headings = [0.0]
        self.stations, self.speeds = self._simulate_motion(
            motion_rng, self.start_tick + tick_count, stopped
        )
        self.times = (np.arange(len(self.stations)) - self.start_tick) / SCAN_RATE_HZ
        headings = np.array(self._headings)
        steps = np.exp(0.5j * (headings[:-1] + headings[1:]))
        self._centre_line = (
            np.arange(len(headings), dtype=float),
            np.r_[0, steps.cumsum()],
            headings,
        )

    def locate(self, station: Array, offset: Array) -> tuple[Array, Array]:
        """Return the positions at `station` and `offset` as x + iy, and the road's heading."""
        metres, centres, headings = self._centre_line
        heading = np.interp(station, metres, headings)
        return np.interp(station, metres, centres) + 1j * offset * np.exp(1j * heading), heading

    def get_block(self, station: float) -> RoadBlock:
        while station >= len(self._headings) - 1:
            self._add_block()
        return self.blocks[bisect.bisect(self.blocks, station, key=lambda block: block.end)]

    def _add_block(self) -> None:
        rng, heading = self._rng, self._headings[-1]
        if self.blocks and rng.random() > _NEW_DISTRICT_PROBABILITY:
            district = self.blocks[-1].district
        else:
            choices = list(DISTRICTS.values())
            district = choices[rng.choice(len(choices), p=[choice.share for choice in choices])]
        start, length = len(self._headings) - 1, int(rng.integers(40, 90))
        turn = rng.uniform(-1, 1) ** 3 * length / district.radius
        curvature = (np.clip(heading + turn, -_MAX_HEADING, _MAX_HEADING) - heading) / length
        self._headings += list(heading + curvature * np.arange(1, length + 1))
        speed = rng.uniform(*district.speed)
        self.blocks.append(RoadBlock(start, start + length, district, curvature, speed))

    def _simulate_motion(
        self, rng: np.random.Generator, tick_count: int, stopped: float
    ) -> tuple[Array, Array]:
        # There are stopped / (1 - stopped) stationary ticks per moving tick, on average.
        stop_probability = stopped / (1 - stopped) / (sum(_STOP_TICK_RANGE) / 2)
        station, stop_ticks, end_station = float(VIEW_DISTANCE), 0, math.inf
        speed = self.get_block(station).speed
        track: list[tuple[float, float]] = []
        while station < end_station:
            track.append((station, speed))
            if len(track) == tick_count:
                end_station = station + VIEW_DISTANCE + 1
            if stop_ticks and not speed:
                stop_ticks -= 1
                continue
            if rng.random() < stop_probability:
                stop_ticks += int(rng.integers(*_STOP_TICK_RANGE, endpoint=True))
            target_speed = 0 if stop_ticks else self.get_block(station).speed
            speed = min(
                max(target_speed, speed - _BRAKING / SCAN_RATE_HZ),
                speed + _ACCELERATION / SCAN_RATE_HZ,
            )
            station += speed / SCAN_RATE_HZ
        self.get_block(station)
        stations, speeds = np.array([*track, (station, speed)]).T.copy()
        return stations, speeds
