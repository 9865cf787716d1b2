import os
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def golden():
    """Loads one file of golden vectors. A missing one is a failure, never a skip."""
    folder = Path(os.environ.get("ODYSSEY_GOLDEN_DIR", Path(__file__).parents[1] / "golden"))

    def load(name):
        with np.load(folder / f"{name}.npz", allow_pickle=False) as arrays:
            return dict(arrays)

    return load
