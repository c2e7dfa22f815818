"""Builds and loads the test-only module, and guards the memory that kernels write."""

import ctypes
import functools
import importlib.util
import math
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import torch
from filelock import FileLock

ORDERS = ("forward", "reverse", "shuffled")
SOURCE_DIRECTORY = Path(__file__).parent


@functools.cache
def load():
    """Build the test-only module, and return it together with its ctypes handle."""
    sanitize = os.environ.get("DAL3D_SANITIZE", "")
    variant = sys.implementation.cache_tag + ("-sanitized" if sanitize else "")
    build_directory = SOURCE_DIRECTORY.parents[1] / "build" / f"harness-{variant}"
    build_directory.mkdir(parents=True, exist_ok=True)
    configure = [
        *("-S", SOURCE_DIRECTORY, "-B", build_directory, "-G", "Ninja"),
        f"-DDAL3D_SANITIZE={sanitize}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    # cmake and ninja come from pip, and the compiler must not inherit a preloaded sanitizer.
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = {**os.environ, "PATH": path, "LD_PRELOAD": ""}
    with FileLock(build_directory / "lock"):
        subprocess.run(["cmake", *configure], check=True, env=environment)
        subprocess.run(["cmake", "--build", build_directory], check=True, env=environment)
    (library,) = build_directory.glob("_harness*.so")
    spec = importlib.util.spec_from_file_location("_harness", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, ctypes.CDLL(str(library))


class GuardedMemory:
    """An allocator of poisoned tensors with guard bytes on both sides."""

    GUARD = 256
    POISON = 0xFB  # about -2.6e36 as a float, and not a valid index or label

    def __init__(self):
        self.blocks = []

    def allocate(self, shape, dtype, device):
        size = math.prod(shape) * dtype.itemsize
        block = torch.full((size + 2 * self.GUARD,), self.POISON, dtype=torch.uint8, device=device)
        self.blocks.append(block)
        return block[self.GUARD : -self.GUARD].view(dtype).view(tuple(shape))

    def check(self):
        for block in self.blocks:
            guards = torch.cat([block[: self.GUARD], block[-self.GUARD :]])
            assert bool((guards == self.POISON).all()), "a kernel wrote out of bounds"
        self.blocks.clear()
