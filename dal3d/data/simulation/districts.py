"""District parameters. docs/simulator.md compares the resulting statistics with real drives."""

from dataclasses import dataclass

type Interval = tuple[float, float]


@dataclass(frozen=True)
class District:
    """An interval is sampled uniformly, in metres. A probability is per side of one block."""

    share: float  # fraction of the blocks
    speed: Interval  # metres per second
    radius: float  # of the tightest bend
    junction: float  # probability that a block starts with a cross street
    shoulder: Interval
    parking: float
    sidewalk: float
    paved: float  # probability that the ground behind the sidewalk is not grass
    fence: float
    fence_height: Interval
    hedge: float
    built: float  # fraction of the plots with a building
    setback: Interval  # from the sidewalk to the buildings
    frontage: Interval
    trees: float  # count per 100 m of one side
    people: float  # count per 100 m of one side; also scales parked bicycles and motorcycles
    traffic: float  # probability of an oncoming vehicle in about 2.5 s
    heavy: float  # multiplies the odds of anything larger than a van


# fmt: off
DISTRICTS = {
    "centre": District(
        share=0.15, speed=(5, 10), radius=70, junction=0.7, shoulder=(0, 0),
        parking=0.4, sidewalk=1, paved=0.7, fence=0.1, fence_height=(0.8, 1.4), hedge=0.1,
        built=0.9, setback=(0, 8), frontage=(10, 28), trees=6, people=2.2, traffic=0.35, heavy=0.8,
    ),
    "residential": District(
        share=0.42, speed=(6.5, 12), radius=55, junction=0.5, shoulder=(0, 0),
        parking=0.33, sidewalk=0.85, paved=0.05, fence=0.28, fence_height=(0.8, 1.8), hedge=0.45,
        built=0.75, setback=(5, 16), frontage=(8, 15), trees=22, people=0.3, traffic=0.12,
        heavy=0.4,
    ),
    "industrial": District(
        share=0.12, speed=(8, 13), radius=90, junction=0.4, shoulder=(0, 1),
        parking=0.2, sidewalk=0.7, paved=0.5, fence=0.45, fence_height=(1.6, 2.4), hedge=0.2,
        built=0.6, setback=(8, 22), frontage=(18, 45), trees=9, people=0.5, traffic=0.3, heavy=3,
    ),
    "rural": District(
        share=0.25, speed=(10, 15), radius=70, junction=0.15, shoulder=(0, 0),
        parking=0.03, sidewalk=0.25, paved=0, fence=0.2, fence_height=(0.9, 1.4), hedge=0.4,
        built=0.06, setback=(10, 25), frontage=(8, 20), trees=40, people=0.15, traffic=0.25,
        heavy=1.5,
    ),
    "highway": District(
        share=0.06, speed=(20, 26), radius=400, junction=0, shoulder=(2, 5),
        parking=0, sidewalk=0, paved=0, fence=0.9, fence_height=(0.7, 0.9), hedge=0,
        built=0, setback=(30, 40), frontage=(20, 40), trees=25, people=0, traffic=0.6, heavy=3,
    ),
}
# fmt: on
