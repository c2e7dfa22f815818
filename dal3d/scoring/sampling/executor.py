"""Run a batch's passes with the fastest execution plan that is exact for the model."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from dal3d.scoring.sampling.plans.base import ExecutionPlan, PassOutputs, is_out_of_memory
from dal3d.scoring.sampling.plans.plain import PlainPlan
from dal3d.scoring.sampling.plans.prefix_cache import PrefixCachePlan
from dal3d.scoring.sampling.plans.tape import TapePlan
from dal3d.scoring.sampling.programs.plan import ProgramPlan
from dal3d.scoring.sampling.sampled_model import ReadFunction, SampledModel
from dal3d.scoring.sampling.sites import LayoutChangedError
from dal3d.scoring.sampling.tape import NotReusableError

__all__ = ["PassExecutor", "PassOutputs", "ReadFunction", "is_out_of_memory"]


class PassExecutor(SampledModel):
    """A `SampledModel` that runs all passes of a batch, falling back from plan to plan.

    Args:
        reuse: Whether to try the plans that share work between passes.
        fuse_head: Whether to try the linear head plan, which yields no logits.
        options: The keyword arguments of `SampledModel`.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        passes: int,
        seed: int,
        *,
        reuse: bool = True,
        fuse_head: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(model, passes, seed, **options)
        self.plan_name = ""  # The latest batch's, with the reason for any fallback.
        self._reuses, self._fuses_head = reuse, fuse_head
        self.reset_plans()

    def reset_plans(self) -> None:
        """Try the fastest plans again from the next batch."""
        self._fallback_suffix = ""
        self._plans: list[ExecutionPlan] = [PlainPlan()]  # Fastest first.
        if self._reuses and not self.is_ensemble and self.pass_count > 1:
            tape_plan = TapePlan(self.wrappers[0], fuse_head=self._fuses_head)
            self._plans = [ProgramPlan(self, tape_plan), PrefixCachePlan(), PlainPlan()]

    def clear_recent_batches(self) -> None:
        """End a run of batches, so that the last batches of several runs get no program."""
        if isinstance(plan := self._plans[0], ProgramPlan):
            plan.recent_batches.clear()

    def request_cell_features(self) -> bool:
        """Set `PassOutputs.cell_features` from the next batch on; return whether that is new."""
        is_new, self.mode.keeps_cell_features = not self.mode.keeps_cell_features, True
        if is_new:
            self.reset_plans()  # Their programs do not compute them.
        return is_new

    def reduce[T](
        self,
        batch: Any,
        reducer: Callable[[PassOutputs], T],
        frame_count: int,
        row_frames: Tensor | None = None,
    ) -> T:
        """Return `reducer(outputs)` for the passes over `batch`, which has `frame_count` frames.

        `row_frames` [R] is the frame of each row if they are concatenated.

        A plan can fail while `reducer` iterates over the passes. `reducer` is then called again
        with the next plan's outputs, and the failed plan is not tried on later batches.
        """
        self.mode.start_batch(frame_count, row_frames)
        while True:
            try:
                return self._run_plan(batch, reducer)
            except LayoutChangedError:
                pass
            except NotReusableError as error:
                self._fallback_suffix = f" ({error})"
                del self._plans[0]
            self.mode.restart_tracking()

    def _run_plan[T](self, batch: Any, reducer: Callable[[PassOutputs], T]) -> T:
        # A separate frame, so that a failed plan's tensors are freed before the next plan runs.
        outputs = self._plans[0].run_passes(self, batch)
        self.plan_name = outputs.plan_name + self._fallback_suffix
        return reducer(outputs)
