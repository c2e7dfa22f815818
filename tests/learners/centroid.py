"""A custom learner that classifies a scan's wall as near or far from its mean point."""

from dataclasses import dataclass

import torch
from torch import nn

from dal3d.learners import Lazy, Learner, Loss


@dataclass(frozen=True, kw_only=True)
class Centroid(Learner):
    hidden: int = 8

    def network(self):
        layers = nn.Linear(4, self.hidden), nn.Tanh(), nn.Dropout(0.2), nn.Linear(self.hidden, 2)
        return nn.Sequential(*layers)

    def input(self, frame):
        return frame.points.abs().mean(0)

    def examples(self, frames):
        return Lazy(lambda frame: (self.input(frame), int(frame.points[:, 0].max() > 11)), frames)

    def loss(self, network, batch):
        inputs, targets = batch
        return Loss(torch.nn.functional.cross_entropy(network(inputs), targets))
