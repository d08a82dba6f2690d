"""Each test here runs on a CUDA GPU or, if DLRT_FAKE_DEVICE names its library, on the fake."""

import os

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

import pytest
import torch

from devices import Cuda, Fake

LIBRARY = os.environ.get("DLRT_FAKE_DEVICE")
FAKE = Fake(LIBRARY) if LIBRARY else None


@pytest.fixture(params=["fake" if FAKE else "cuda"])
def rig():
    """The device, and the means to slow it down and to watch it."""
    if not FAKE and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    chosen = FAKE or Cuda()
    torch.manual_seed(0)
    yield chosen
    chosen.reset()
