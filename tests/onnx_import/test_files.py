"""Reading ONNX files: what is accepted, and what each kind of bad file is told."""

import random

import numpy as np
import onnx
import pytest
from onnx_models import Net, assert_all_close, onnxruntime_outputs, small_cnn

import tensmith
from tensmith import TensmithError

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def external(tmp_path):
    """The path of a model with its weights in ``weights.bin``, its inputs, and its outputs."""
    net, y = small_cnn()
    model, path = net.model(y), tmp_path / "my model" / "model.onnx"
    expected = onnxruntime_outputs(model, net.feed)
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=64)
    return path, net.feed, expected


def point_data_at(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())


def test_external_data(external, monkeypatch):
    path, feed, expected = external
    assert_all_close(tensmith.compile(path)(feed), expected)
    monkeypatch.chdir(path.parent)
    assert_all_close(tensmith.compile("model.onnx")(feed), expected)


def test_a_download_caches_links_are_followed(external, tmp_path):
    path, feed, expected = external
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(path.parent / name)
    assert_all_close(tensmith.compile(tmp_path / "snapshot" / "model.onnx")(feed), expected)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, way):
    path, outside = external[0], tmp_path / "outside.bin"
    (path.parent / "weights.bin").rename(outside)
    (path.parent / "link.bin").symlink_to(outside)
    point_data_at(
        path, {"relative": "../outside.bin", "absolute": str(outside), "link": "link.bin"}[way]
    )
    with pytest.raises(TensmithError, match="outside the model's folder"):
        tensmith.compile(path)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "is missing"), (bytes(100), "is cut short"), (LFS_POINTER, "is a Git LFS pointer")],
)
def test_bad_external_data(external, content, complaint):
    data = external[0].parent / "weights.bin"
    data.unlink() if content is None else data.write_bytes(content)
    with pytest.raises(TensmithError, match=f"weights.bin .*{complaint}"):
        tensmith.compile(external[0])


def test_a_proto_without_its_external_data(external):
    with pytest.raises(TensmithError, match="pass the model's path"):
        tensmith.compile(onnx.load(external[0], load_external_data=False))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "is a Git LFS pointer; run `git lfs pull`"),
        (b"PK\x03\x04....", "zip archive"),
        (b"\n<!doctype html><html>", "a web page"),
        (b"just some text", "is not an ONNX model"),
        (None, "No such file"),
    ],
)
def test_files_that_are_no_model(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(TensmithError, match=f"m.onnx.*{complaint}"):
        tensmith.compile(tmp_path / "m.onnx")


def test_a_file_cut_short_anywhere_is_refused(tmp_path):
    net = Net()
    content = net.model(net.conv(net.input(1, 1, 3, 3), 1, 1)).SerializeToString()
    for length in range(len(content)):
        (tmp_path / "m.onnx").write_bytes(content[:length])
        with pytest.raises(TensmithError, match=r"m\.onnx"):
            tensmith.from_onnx(tmp_path / "m.onnx")


def test_damaged_bytes_give_a_graph_or_a_clear_error(tmp_path):
    net = Net()
    x = net.MaxPool(
        net.batch_norm(net.conv(net.input(1, 2, 5, 5), 2, 2, 2), 2), kernel_shape=[2, 2]
    )
    x = net.Reshape(net.Concat(x, net.Pad(x, np.zeros(8, int)), axis=1), np.array([1, -1]))
    content, rng, refused = net.model(net.Softmax(x)).SerializeToString(), random.Random(0), 0
    for _ in range(1500):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] = rng.choice(
            [0, 1, 2, 7, 127, 255, rng.randrange(256)]
        )
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            tensmith.from_onnx(tmp_path / "m.onnx")
        except TensmithError:
            refused += 1
    assert 500 < refused < 1500
