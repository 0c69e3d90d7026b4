#!/usr/bin/env python3
"""Time several builds beside each other, taking turns in one process.

    python compare.py MODELS_DIR/resnet50 MODELS_DIR/old_resnet50 [-O 1]

Each row gives a build's time as a share of the row before it: the median over turns.
"""

import argparse
import time
import timeit
from pathlib import Path

import numpy as np
from race import error_of, read_tensors

import tensmith

TURNS = 30
TURN_SECONDS = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("-O", "--opt-level", type=int, default=3)
    args = parser.parse_args()
    builds = []
    for folder in args.folders:
        inputs = read_tensors(folder, "input")
        shapes = {name: x.shape for name, x in inputs.items()}
        model = tensmith.compile(folder / "model.onnx", shapes=shapes, opt_level=args.opt_level)
        builds.append((folder.name, model, inputs, read_tensors(folder, "output")))
    times = np.array([[turn(model, x) for _, model, x, _ in builds] for _ in range(TURNS)]).T
    for row, (label, model, inputs, expected) in enumerate(builds):
        share = np.median(times[row] / times[max(row - 1, 0)])
        error = error_of(model(inputs), expected)
        print(f"{label:24} {np.median(times[row]) * 1e3:9.3f} ms  {share:.2f}  error {error:.1e}")


def turn(model: tensmith.Model, inputs: dict[str, np.ndarray]) -> float:
    times, deadline = [], time.perf_counter() + TURN_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(timeit.timeit(lambda: model(inputs), number=1))
    return float(np.median(times))


if __name__ == "__main__":
    main()
