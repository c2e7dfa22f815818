"""Training with a checkpoint cache, keyed by a digest of every input of the training.

Strategies therefore share their first round, and a resumed run reuses its finished models.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from dal3d.common.hashing import compute_digest
from dal3d.data import Frame
from dal3d.learners import Learner, Model, load_checkpoint, save_checkpoint, train
from dal3d.loop.config import LoopConfig
from dal3d.loop.oracle import LabelStatus
from dal3d.loop.seeds import derive_seed
from dal3d.loop.storage.writer import Store
from dal3d.loop.stored_settings import compute_checkpoint_digest, get_learner_settings
from dal3d.loop.training_set import TrainingSet


@dataclass(frozen=True)
class ModelCache:
    """The models of one labelled set, `labels` by unit id, whose frames `training_set` loads.

    It returns keys, never models: loading from the file makes a resumed run bit-identical.
    """

    store: Store
    config: LoopConfig
    seed: int
    labels: Mapping[str, LabelStatus]
    training_set: TrainingSet
    device: torch.device
    progress: bool

    def ensure_trained(self, member: int = 0, parent_key: str | None = None) -> str:
        """Return the key of a model trained on `labels`, training it on a cache miss.

        It is fine-tuned from `parent_key` if given. Otherwise ensemble member `member` has the same
        initial weights in every round and strategy, so that curves differ only by their labels.
        """
        seed = self._derive_seed(member, parent_key)
        key = self.compute_key(member, parent_key)
        if not (path := self.store.get_model_path(key)).is_file():
            frames = self.training_set.frames
            initial = self._load_initial(frames, seed, parent_key)
            model = train(initial, frames, seed=seed, device=self.device, progress=self.progress)
            save_checkpoint(model, path, overwrite=True)
        return key

    def compute_key(self, member: int, parent_key: str | None) -> str:
        settings = json.dumps(get_learner_settings(self.config.get_learner()), sort_keys=True)
        versions = [status.version for status in self.labels.values()]
        inputs: list[object] = [list(self.labels), versions]
        if propagation_sources := self.training_set.propagation_sources:
            inputs.append(propagation_sources)
        labels_digest = compute_digest([json.dumps(inputs)])
        seed, weights_digest = (
            self._derive_seed(member, parent_key),
            parent_key or self._pretrained_digest,
        )
        return compute_digest([settings, str(seed), weights_digest, labels_digest])

    def _derive_seed(self, member: int, parent_key: str | None) -> int:
        return derive_seed(self.seed, "train", member, parent_key or "")

    @cached_property
    def _pretrained_digest(self) -> str:
        return compute_checkpoint_digest(path) if (path := self.config.start.weights) else ""

    def _load_initial(
        self, frames: Sequence[Frame], seed: int, parent_key: str | None
    ) -> Learner | Model:
        if parent_key:
            return self.store.models([parent_key], self.device)[0]
        if (path := self.config.start.weights) is None:
            return self.config.get_learner()
        pretrained = load_checkpoint(path, "cpu")
        learner = self.config.get_learner().fitted(frames)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            network = learner.network()
        try:
            network.load_state_dict(pretrained.network.state_dict())
        except RuntimeError:
            raise ValueError(f"weights: {path} does not fit the learner's network") from None
        return Model(learner, network)
