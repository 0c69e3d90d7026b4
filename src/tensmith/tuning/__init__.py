"""Measures candidate kernels, and logs the results for later compiles. See ``docs/tuning.md``."""

from tensmith.tuning.api import Report, tune
from tensmith.tuning.runner import LocalRunner, Runner
from tensmith.tuning.search import Outcome
from tensmith.tuning.task import Program, Task
from tensmith.tuning.templates import get_config, template

__all__ = [
    "LocalRunner",
    "Outcome",
    "Program",
    "Report",
    "Runner",
    "Task",
    "get_config",
    "template",
    "tune",
]
