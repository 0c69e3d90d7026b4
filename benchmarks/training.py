#!/usr/bin/env python3
"""Check gradients against PyTorch's, and time training steps beside eager PyTorch.

    python training.py

It needs Tensmith and scikit-learn installed in the environment of export.py. The digits are the
1,797 of Alpaydin and Kaynak's Optical Recognition of Handwritten Digits, from scikit-learn.
"""

import io
import time
from collections.abc import Callable

import numpy as np
import onnx
import sklearn.datasets
import timm
import torch
from export import photo
from torch.nn import functional

import tensmith
from tensmith import nn

BATCH, RATE, EPOCHS, HELD_OUT = 32, 0.1, 30, 360
TURNS = 15


def compare(label: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    def turn(step: Callable[[], object]) -> float:
        time.sleep(0.08)  # the other engine's threads stop spinning
        step()
        times, deadline = [], time.perf_counter() + 0.12
        while len(times) < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        return float(np.median(times))

    times = np.array([(turn(ours), turn(theirs)) for _ in range(TURNS)])
    (own, other), speedup = np.median(times, 0) * 1e3, np.median(times[:, 1] / times[:, 0])
    print(f"{label}: tensmith {own:.3f} ms, pytorch {other:.3f} ms, speed-up {speedup:.2f}")


def largest_error(ours: list[np.ndarray], theirs: list[torch.Tensor]) -> float:
    """Each tensor's counts against its own largest magnitude."""
    pairs = zip(ours, (each.detach().numpy() for each in theirs), strict=True)
    return max(np.abs(got - want).max() / np.abs(want).max() for got, want in pairs)


def digits(side: int) -> None:
    """At a `side` of 32, the images are enlarged to about the size of MNIST's."""
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    images = (
        (images.reshape(-1, 1, 8, 8) / 16).astype("f").repeat(side // 8, 2).repeat(side // 8, 3)
    )
    random, title = np.random.default_rng(0), f"digits {side}x{side}"
    test, train = np.split(random.permutation(len(labels)), [HELD_OUT])

    x = nn.Variable("data", ("batch", 1, side, side))
    for number, channels in enumerate((16, 32)):
        x = nn.relu(nn.conv2d(x, channels, 3, padding=1, name=f"conv{number}"))
        x = nn.max_pool2d(x, 2, 2)
    scores = nn.dense(nn.flatten(x), 10, name="dense")
    loss = nn.mean(nn.softmax_cross_entropy(scores, nn.Variable("label")))
    params = nn.init_params(loss, initializer=nn.He())
    weights = [nn.Variable(name) for name in params]
    updated = [
        w - RATE * g for w, g in zip(weights, tensmith.gradients(loss, weights), strict=True)
    ]
    step = tensmith.compile(updated, shapes={"data": (BATCH, 1, side, side)})

    theirs = [torch.tensor(x, requires_grad=True) for x in params.values()]
    first = {"data": images[train[:BATCH]], "label": labels[train[:BATCH]]}
    data, label = map(torch.from_numpy, first.values())
    optimiser = torch.optim.SGD(theirs, RATE)

    def eager_step() -> None:
        x = data
        for weight, bias in (theirs[:2], theirs[2:4]):
            x = functional.max_pool2d(functional.conv2d(x, weight, bias, padding=1).relu(), 2)
        optimiser.zero_grad()
        functional.cross_entropy(functional.linear(x.flatten(1), *theirs[4:]), label).backward()
        optimiser.step()

    eager_step()
    print(f"{title}: error after a step {largest_error(step(first | params), theirs):.1e}")
    compare(title, lambda: step(first | params), eager_step)
    for _ in range(EPOCHS):
        for batch in random.permutation(train)[: len(train) // BATCH * BATCH].reshape(-1, BATCH):
            params = dict(
                zip(params, step(data=images[batch], label=labels[batch], **params), strict=True)
            )
    (found,) = tensmith.compile(scores, values=params)(images[test])
    print(f"{title}: {np.mean(found.argmax(1) == labels[test]):.1%} of {HELD_OUT} held out")


def resnet18(batch: int, dtype: torch.dtype) -> None:
    """In float32, rounding may tip a relu or a pool the other way, and so move a gradient."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(dtype)
    images = torch.cat([photo(224, name) for name in (("chelsea", "coffee") * 4)[:batch]]).to(dtype)
    seed, weights = torch.randn(batch, 1000, dtype=dtype), dict(model.named_parameters())
    file = io.BytesIO()
    options = {"input_names": ["data"], "dynamo": False, "do_constant_folding": False}
    torch.onnx.export(model, (images,), file, **options)
    graph = tensmith.from_onnx(onnx.load_from_string(file.getvalue()))
    backward = tensmith.gradient_graph(graph, ["data", *weights], ["seed"], feed_weights=True)
    step = tensmith.compile(backward)
    feed = {
        name: x.detach().numpy() for name, x in (weights | {"data": images, "seed": seed}).items()
    }

    def eager_step() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(
            model(images.requires_grad_()), [images, *weights.values()], seed
        )

    title = f"resnet18, batch {batch}, {dtype}"
    print(f"{title}: largest error {largest_error(step(feed), eager_step()):.1e}")
    if dtype is torch.float32:
        compare(title, lambda: step(feed), eager_step)


if __name__ == "__main__":
    torch.manual_seed(0)
    for side in (8, 32):
        digits(side)
    for batch in (1, 8):
        resnet18(batch, torch.float32)
    resnet18(8, torch.float64)
