import pytest
import torch


@pytest.fixture(autouse=True)
def in_double_precision():
    """Runs can then be compared over many steps, with a tolerance that no mistake fits in."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
