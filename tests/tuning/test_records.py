"""Tuning logs: reading what people and interruptions leave, and applying it."""

import json
from pathlib import Path

import pytest
from onnx_models import Net

import tensmith
from tensmith import TensmithError
from tensmith.core.records import LOG_VERSION, History, Record, append_to_log, read_log

FIXTURES = Path(__file__).parent.parent / "fixtures"
TARGET = "llvm -mtriple=x86_64-unknown-linux-gnu -mcpu=haswell"
CONV = "conv float32[1,32,12,12] float32[32,32,3,3] pads=[[1,1],[1,1]] channels=first,last"
DIRECT = {"template": "tiled_conv", "tile": [3, 8], "blocking": [9, 2, 3], "staging": "whole"}
WINOGRAD = DIRECT | {"template": "winograd_conv", "sides": [2, 3], "blocking": [9, 2, 1]}
RECORDS = [Record(CONV, TARGET, DIRECT, 0.8, 1.0), Record(CONV, TARGET, WINOGRAD, 1.0, 2.0)]


def listing(log, target=TARGET, **context):
    net = Net()
    y = net.MatMul(net.conv(net.input(1, 32, 12, 12), 32, 32), net.noise(12, 40))
    with tensmith.apply_history_best(log), tensmith.PassContext(**context):
        return tensmith.compile(net.model(y), target).lib.get_source("graph")


@pytest.fixture
def log(tmp_path):
    append_to_log(tmp_path / "log.jsonl", RECORDS)
    return tmp_path / "log.jsonl"


def test_the_best_share_of_the_default_wins_among_what_is_allowed(log):
    assert "sides=(2, 3), tile=3x8, blocking=9x2x1" in listing(log)
    assert "tile=3x8, blocking=9x2x3" in listing([log], disabled_pass=["Winograd"])
    assert "tile=3x8" not in listing(None) + listing(log, "llvm -mtriple=x86_64 -mcpu=znver3")


def test_a_later_record_replaces_an_earlier_one(log):
    append_to_log(log, [Record(CONV, TARGET, WINOGRAD, error="run: it crashed")])
    assert "blocking=9x2x3" in listing(log)
    append_to_log(log, [Record(CONV, TARGET, DIRECT, 0.995, 1.0)])
    assert listing(log) == listing(None)


@pytest.mark.parametrize("version", range(1, LOG_VERSION + 1))
def test_logs_of_every_version_still_apply(version):
    graph = listing(FIXTURES / f"v{version}" / "tuning.jsonl")
    assert "sides=(2, 3), tile=3x8, blocking=9x2x1" in graph
    assert "tile=2x16, blocking=8x1x1" in graph


def test_a_line_torn_anywhere_loses_only_itself(log):
    first, second = log.read_bytes().splitlines(keepends=True)
    for length in range(len(second) - 1):
        log.write_bytes(torn := first + second[:length])
        assert read_log(log) == RECORDS[:1]
        append_to_log(log, RECORDS[1:])
        assert read_log(log) == RECORDS
        assert log.read_bytes().startswith(torn)


def test_ordinary_variations_read_the_same(log):
    lines = [
        json.dumps(json.loads(line) | {"note": "é"}, sort_keys=True, ensure_ascii=False)
        for line in log.read_text().splitlines()
    ]
    log.write_bytes(("\ufeff# mine\r\n\r\n  " + " \r\n".join(lines)).encode())
    assert read_log(log) == RECORDS


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("hello", "line 3: this is not a tuning record"),
        ("[" * 100_000, "not a tuning record"),
        ("x" * (1 << 21), "over the limit"),
        ('{"input": ["llvm", "dense"], "version": 0.2}', "TVM's logs do not apply"),
        ('{"version": 2, "workload": ""}', "has version 2"),
        ('{"version": 1, "workload": "", "target": ""}', "'knobs' is missing"),
        ('{"version": 1, "workload": "", "target": "", "knobs": {}, "seconds": NaN}', "'seconds'"),
    ],
    ids=range(7),
)
def test_other_lines_are_refused_by_number(log, line, complaint):
    log.write_text(log.read_text() + line)
    with pytest.raises(TensmithError, match=f"log.jsonl.*{complaint}"):
        tensmith.apply_history_best(log)


def test_missing_files_and_wrong_arguments(tmp_path):
    with pytest.raises(TensmithError, match=r"cannot read .*absent"):
        tensmith.apply_history_best(tmp_path / "absent")
    with pytest.raises(TensmithError, match="takes the path"):
        tensmith.apply_history_best(3)


@pytest.mark.parametrize(
    "change",
    [
        *[{"tile": tile} for tile in ([0, 8], [3, 7], [300, 8], [3, 8, 1], [3.0, 8], "ab", None)],
        *[{"blocking": blocking} for blocking in ([10, 1, 1], [9, 1, 5], [9, -1, 1], [9, 1])],
        *[{"template": name} for name in ("tiled_matmul", "depthwise_conv", "other", [])],
        {"staging": "none"},
        WINOGRAD | {"sides": [8, 8]},
        WINOGRAD | {"sides": [1, 1]},
    ],
    ids=str,
)
def test_knobs_that_do_not_fit_are_an_error_and_never_a_kernel(change):
    history = History([Record(CONV, TARGET, DIRECT | change, 1.0, 2.0)])
    with history.in_use(), pytest.raises(TensmithError, match="does not fit conv float32"):
        listing(None)
