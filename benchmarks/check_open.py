#!/usr/bin/env python3
"""Check pretrained models that are compiled once with open sizes, and time what that costs.

    python check_open.py MODELS_DIR

MODELS_DIR holds minilm from export.py, and distilgpt2 from export_more.py.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from compare import TURNS, turn
from race import read_tensors

import tensmith

TOLERANCE = 1e-4


def packaged(folder: Path) -> tensmith.Model:
    with tempfile.TemporaryDirectory() as scratch:
        tensmith.compile(folder / "model.onnx").save(path := Path(scratch) / "model.tar")
        return tensmith.load(path)


def check_encoder(folder: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    model, example = packaged(folder), read_tensors(folder, "input")
    fixed = tensmith.compile(folder / "model.onnx", shapes={n: x.shape for n, x in example.items()})
    shares = [turn(model, example) / turn(fixed, example) for _ in range(TURNS)]
    print(f"{folder.name}: open sizes take {np.median(shares):.2f} of the fixed build's time")

    oracle = onnxruntime.InferenceSession(folder / "model.onnx")
    random, worst = np.random.default_rng(0), 0.0
    sizes = [(1, length) for length in range(1, 513)]
    sizes += [(batch, length) for batch in (3, 8) for length in (*range(1, 512, 17), 512)]
    for batch, length in sizes:
        ids = random.integers(0, 30000, (batch, length))
        mask = np.arange(length) <= random.integers(0, length, (batch, 1))
        feed = dict(zip(example, (ids, mask.astype("int64"), ids % 2), strict=False))
        for got, want in zip(model(feed), oracle.run(None, feed), strict=True):
            assert got.shape == want.shape
            worst = np.maximum(worst, np.abs(got - want).max() / np.abs(want).max())
    print(f"{folder.name}: largest error over {len(sizes)} sizes {worst:.1e}")
    assert worst < TOLERANCE

    before = model(example)
    try:
        model(example | {name: x + 10**6 for name, x in list(example.items())[:1]})
    except tensmith.TensmithError as error:
        print(f"{folder.name}: a bad token gives: {error}")
    else:
        raise AssertionError("a bad token went unnoticed")
    assert all(map(np.array_equal, model(example), before))


def check_decoder(folder: Path) -> None:
    model = packaged(folder)
    with np.load(folder / "greedy.npz") as stored:
        tokens, expected = stored["prompt"], stored["tokens"]
    new = tokens
    past = [np.zeros((1, info.shape[1], 0, info.shape[3]), "f") for info in model.inputs[2:]]
    while tokens.shape != expected.shape:
        logits, *past = model(new, np.ones_like(tokens), *past)
        new = logits[:, -1:].argmax(-1)
        tokens = np.concatenate([tokens, new], 1)
    np.testing.assert_array_equal(tokens, expected)
    print(f"{folder.name}: the greedy tokens are PyTorch's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models_dir", type=Path)
    folder = parser.parse_args().models_dir
    check_encoder(folder / "minilm")
    for name in ("distilgpt2", "distilgpt2_torchscript"):
        check_decoder(folder / name)


if __name__ == "__main__":
    main()
