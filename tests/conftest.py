import os
from pathlib import Path

# Parallel test workers share the cores, and threads that spin while they wait would starve them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Equality tests compare with float32 or float64 references, which TF32 would miss by 1e-3.
torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="session")
def sample_data():
    """The directory of real KITTI and SemanticKITTI samples."""
    if "DAL3D_SAMPLE_DATA" not in os.environ:
        pytest.skip("set DAL3D_SAMPLE_DATA to the directory of real sample scans")
    return Path(os.environ["DAL3D_SAMPLE_DATA"])


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)
