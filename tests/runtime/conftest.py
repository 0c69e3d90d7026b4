import pytest
from onnx_models import onnxruntime_outputs, small_cnn

import tensmith


@pytest.fixture(scope="session")
def cnn():
    """A compiled model, its input, and its right output."""
    net, y = small_cnn()
    return (
        tensmith.compile(net.model(y)),
        net.feed["data"],
        onnxruntime_outputs(net.model(y), net.feed),
    )


@pytest.fixture
def package(cnn, tmp_path):
    cnn[0].save(tmp_path / "m.tar")
    return tmp_path / "m.tar"
