import random

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_fuzzer_passes_first_seeds(name, tmp_path):
    for seed in range(200):
        try:
            TARGETS[name](random.Random(seed), tmp_path)
        except Exception as error:
            error.add_note(f"repeat with: python -m tests.fuzz {name} --start {seed} --count 1")
            raise
