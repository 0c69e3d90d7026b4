import sys

import pytest
from onnx_models import small_cnn

import tensmith
from tensmith.codegen.llvm import workers


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def check(seed=0):
    net, y = small_cnn(seed)
    net.check(y, levels=[3])


def test_other_weights_need_no_new_code(folder, monkeypatch):
    check(seed=0)
    monkeypatch.setattr(workers.Emitter, "submit", None)
    check(seed=1)


def test_damaged_and_swapped_entries_are_compiled_again(folder):
    check()
    first, second, third, *_ = entries = sorted(folder.rglob("*.bin"))
    before = [entry.read_bytes() for entry in entries]
    first.write_bytes(before[0][:-9])
    second.write_bytes(before[2])
    third.write_bytes(b"")
    check()
    assert [entry.read_bytes() for entry in entries] == before


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file, not a folder")
    check()
    assert folder.read_text() == "a file, not a folder"


@pytest.mark.parametrize("helpers_work", [True, False])
def test_helper_processes_compile_or_are_done_without(folder, monkeypatch, helpers_work):
    here, emit = [], workers.machine.emit_object
    monkeypatch.setattr(workers, "available_cores", lambda: 2)
    monkeypatch.setattr(workers.machine, "emit_object", lambda *args: here.append(1) or emit(*args))
    if not helpers_work:
        monkeypatch.setattr(sys, "executable", str(folder / "python"))
    net, y = small_cnn()
    tensmith.compile(net.model(y))
    assert (len(here) < len(list(folder.rglob("*.bin")))) == helpers_work
    check()
