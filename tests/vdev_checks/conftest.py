import pytest
import torch


@pytest.fixture
def vdevs(virtual):
    return [torch.device("vdev", index) for index in range(8)]
