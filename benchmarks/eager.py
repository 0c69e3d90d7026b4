#!/usr/bin/env python3
"""Race Tensmith against eager PyTorch, with the arguments and the method of race.py.

    python eager.py MODELS_DIR/resnet18 MODELS_DIR/resnet50

It needs Tensmith installed in the environment of export.py.
"""

import sys
from pathlib import Path

import race


def load_pytorch(path: Path, inputs: race.Arrays, threads: int) -> race.Infer:
    import torch
    from export import BUILDERS

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model = BUILDERS[path.parent.name]()[0].eval()
    return lambda feed: [model(*map(torch.from_numpy, feed.values())).numpy()]


if __name__ == "__main__":
    race.ENGINES = {"tensmith": race.load_tensmith, "pytorch": load_pytorch}
    sys.exit(race.main())
