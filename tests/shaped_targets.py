"""Schedules shaped for other processors; LLVM fits their vectors to the one we run on."""

import dataclasses

from tensmith.core.target import Target

WIDTHS = [(32, 16), (64, 32), (16, 32), (16, 16)]


def shaped_target(seed, cache=None):
    """A tiny cache forces blocking on small shapes."""
    vector_bytes, registers = WIDTHS[seed % len(WIDTHS)]
    return dataclasses.replace(
        Target.parse("llvm"),
        vector_bytes=vector_bytes,
        vector_registers=registers,
        l2_bytes=cache or (8 << 10 if seed % 3 == 0 else 512 << 10),
        cores=1 + seed % 5,
    )
