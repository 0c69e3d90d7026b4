import pytest
from onnx_models import Net


@pytest.fixture
def net():
    return Net()
