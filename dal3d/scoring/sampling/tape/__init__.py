"""Tapes: record the operators of one pass, and replay them with other masks or inputs."""

from dal3d.scoring.sampling.tape.masked import Tape
from dal3d.scoring.sampling.tape.prefix import PrefixTape
from dal3d.scoring.sampling.tape.recording import PrefixTensor, TracedTensor, unwrap_recorded
from dal3d.scoring.sampling.tape.steps import NotReusableError, StepSequence, TapeSlot, TapeStep

__all__ = [
    "NotReusableError",
    "PrefixTape",
    "PrefixTensor",
    "StepSequence",
    "Tape",
    "TapeSlot",
    "TapeStep",
    "TracedTensor",
    "unwrap_recorded",
]
