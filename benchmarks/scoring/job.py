"""Score simulated range images with SqueezeSegV2 in a separate process, alone or under torchrun.

`python -m benchmarks.scoring.job FRAMES` prints the seconds, without start-up.
"""

import os
import sys
import time

from benchmarks.scoring.helpers import build_model, make_images, score_pool
from dal3d.learners.segmentation.squeezeseg import SqueezeSegV2


class RolledImagePool:
    def __init__(self, frame_count):
        self.frame_count, self.image = frame_count, make_images(1, 5, 64, 1024)[0]

    def __len__(self):
        return self.frame_count

    def __getitem__(self, index):
        return self.image.roll(index, -1)


if __name__ == "__main__":
    model = build_model("cpu", SqueezeSegV2)
    score_pool(model, RolledImagePool(2), 1)  # Also synchronises the ranks.
    start_time = time.perf_counter()
    score_pool(model, RolledImagePool(int(sys.argv[1])), 1)
    if os.environ.get("RANK", "0") == "0":
        print(time.perf_counter() - start_time)
