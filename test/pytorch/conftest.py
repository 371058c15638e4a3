import os

import pytest
import torch


def need_gpu():
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("TILEWELD_REQUIRE_GPU") == "1" else pytest.skip)("there is no GPU")
    return "cuda"


@pytest.fixture
def gpu():
    return need_gpu()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return need_gpu() if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(1)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.compiler.reset()
