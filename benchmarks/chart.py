#!/usr/bin/env python3
"""Draw docs/speed.svg from the first table of docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    table = re.search(r"(?m)(^\|.*\n)+", (DOCS / "performance.md").read_text())[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tensmith"}
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    bars = axes.barh([row[0] for row in rows], [float(row[4]) for row in rows], color="#3b6ea5")
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed-up over the faster of ONNX Runtime and OpenVINO, two threads")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
