import numpy as np
import onnx
import pytest
from onnx_models import Net, onnxruntime_outputs, small_cnn, write_test_folder


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Works in a test folder that also holds ``in.npz``. Returns the right outputs."""
    monkeypatch.chdir(tmp_path)
    net, y = small_cnn()
    outputs = onnxruntime_outputs(net.model(y), net.feed)
    write_test_folder(tmp_path, net.model(y), net.feed, outputs)
    np.savez("in.npz", **net.feed)
    return outputs


@pytest.fixture
def open_model(tmp_path, monkeypatch):
    """``open.onnx`` doubles an input with an open batch size and an awkward name."""
    monkeypatch.chdir(tmp_path)
    net = Net()
    x = net.input(1, 2, name="gpu_0/data:0", declared=["n", 2])
    onnx.save(model := net.model(net.Add(x, x)), "open.onnx")
    return model
