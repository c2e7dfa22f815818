from collections.abc import Callable

from torch import Tensor

cuda_build: str | None

def instruction_sets() -> list[tuple[str, int]]: ...
def run_cpu(
    name: str, fields: tuple[object, ...], isa: int, threads: int, allocate: Callable[[int], Tensor]
) -> None: ...
def run_gpu(
    name: str,
    fields: tuple[object, ...],
    device: int,
    stream: int,
    allocate: Callable[[int], Tensor],
) -> None: ...
