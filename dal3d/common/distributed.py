"""The rank of this process in a torchrun job, read without importing torch."""

import os


def get_rank_and_world_size() -> tuple[int, int]:
    """Return (0, 1) outside a job. Other tools set RANK too, so MASTER_ADDR is also required."""
    if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))


def reject_unlaunched_tasks() -> None:
    """Raise if `srun` started several tasks that have no rank, and would each do all the work."""
    task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if task_count > 1 and not {"MASTER_ADDR", "RANK"} <= os.environ.keys():
        raise ValueError(
            f"srun started {task_count} tasks without RANK and MASTER_ADDR, so each would score "
            "the whole pool. Start one torchrun per node: srun --ntasks-per-node=1 torchrun "
            '--nnodes="$SLURM_NNODES" --nproc-per-node=gpu --rdzv-backend=c10d '
            '--rdzv-endpoint="$(scontrol show hostnames | head -1)" --no-python COMMAND. If each '
            "task has its own pool, pass shard=False, or unset SLURM_STEP_NUM_TASKS"
        )
