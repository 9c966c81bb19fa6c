"""When the native launcher is asked for, and what it hands over. No GPU is involved."""

import ctypes
import logging
import time

import pytest
from cuda.bindings import driver as cuda

from kernelpkg.model.host import Target
from kernelpkg.model.lockfile import Pin, format_lock
from kernelpkg.model.signature import parse_param
from kernelpkg.runtime import native
from kernelpkg.runtime.frame import SHAPE, attributes_of, packer
from kernelpkg.runtime.packing import packing_of
from kernelpkg.runtime.shapes import Options
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import builtin_names
from tests.runtime.launch_config import attribute_bytes

CONTEXT, OTHER_CONTEXT, FUNCTION = 0x1000, 0x2000, 0x3000
ADDRESS = ctypes.c_void_p
ADDRESSES = ctypes.POINTER(ADDRESS)


def reviewed(is_busy, **changes):
    launcher = native.NativeLauncher()
    launcher.review(load_settings()._replace(**changes), 0, is_busy)
    return launcher


def settled(launcher):
    deadline = time.monotonic() + 120
    while launcher._is_wanted and not launcher.is_loaded and time.monotonic() < deadline:
        time.sleep(0.05)
        launcher.review(load_settings(), 0, True)
    return launcher


@pytest.mark.slow
def test_a_busy_process_gets_it_in_the_background_and_the_next_has_a_hit(cache, caplog):
    assert not reviewed(False).is_loaded and not cache.exists()
    launcher = reviewed(True, on_miss="wait")
    assert not launcher.is_loaded
    assert settled(launcher).is_loaded
    assert reviewed(False, offline=True, on_miss="error").is_loaded
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("case", ["journal", "lock", "offline", "error", "unwritable"])
def test_it_is_not_asked_for_where_a_job_is_unwanted(case, tmp_path, cache, caplog):
    (journal := tmp_path / "journal").mkdir()
    (lock := tmp_path / "lock").write_bytes(
        format_lock([Pin("a", "1", Target(), "0" * 64, "0" * 64)])
    )
    changes = {
        "journal": {"journal": journal},
        "lock": {"lock": lock},
        "offline": {"offline": True},
        "error": {"on_miss": "error"},
        "unwritable": {"cache": lock / "cache"},
    }
    launcher = reviewed(True, **changes[case])
    assert not (launcher.is_loaded or launcher._request or cache.exists() or [*journal.iterdir()])
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_with_no_compiler_it_is_given_up_in_silence(monkeypatch, tmp_path, caplog, capfd):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    launcher = settled(reviewed(True))
    assert not (launcher.is_loaded or launcher._is_wanted)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert capfd.readouterr() == ("", "")


def test_commands_with_no_module_leave_it_out():
    assert builtin_names() == ["moe", "sparse_metadata", "topk"]


@pytest.mark.parametrize("current", [CONTEXT, OTHER_CONTEXT, None])
def test_it_hands_over_what_was_packed_in_the_functions_context(native_launcher, current):
    contexts, seen = [current], []

    def launch(address, function, arguments, extra):
        config = cuda.CUlaunchConfig(_ptr=address)
        assert attribute_bytes(address, 2) == b"".join(attributes)
        seen.append((contexts[-1], function, extra, int(config.hStream), config.numAttrs))
        seen.append((config.gridDimX, config.blockDimZ, config.sharedMemBytes))
        seen.append((ctypes.string_at(arguments[0], 1), ctypes.string_at(arguments[1], 4)))
        return 720

    def callback(function, *types):
        return ctypes.CFUNCTYPE(ctypes.c_int, *types)(lambda *values: function(*values) or 0)

    callbacks = (
        callback(launch, ADDRESS, ADDRESS, ADDRESSES, ADDRESS),
        callback(lambda out: out.__setitem__(0, contexts[-1]), ADDRESSES),
        callback(contexts.append, ADDRESS),
        callback(lambda out: out.__setitem__(0, contexts.pop()), ADDRESSES),
    )
    library = dict(zip(native.DRIVER_CALLS, callbacks, strict=True))
    packing = packing_of((parse_param("a: i8"), parse_param("s: {b: u8, c: i16}")))
    attributes = attributes_of(Options((2, 3, 4), cooperative=True))
    submit = native_launcher.bind(library, CONTEXT, FUNCTION, packing, attributes)
    assert submit(packer(packing).pack(-1, 2, 3, SHAPE.pack(10, 9, 8, 7, 6, 5, 99), 0xAB0)) == 720
    assert seen == [(CONTEXT, FUNCTION, None, 0xAB0, 2), (10, 5, 99), (b"\xff", b"\2\0\3\0")]
    assert contexts == [current]
    with pytest.raises(ValueError, match="another kernel"):
        submit(b"short")
