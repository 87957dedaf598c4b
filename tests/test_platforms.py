"""The trainer needs none of the calls that only Linux has."""

import os
import platform
import sys
from functools import cache
from types import SimpleNamespace

import pytest
from tiny import flags, log, relative_error, saved

import train
from engine import kernels, memory, ranks


def test_a_run_under_torchrun_trains_as_if_on_macos(tiny, tmp_path, monkeypatch):
    train.main(flags(tiny, tmp_path / "linux", max_steps=1))

    for module in (kernels, ranks):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin", stdout=sys.stdout))
    for module in (kernels, memory, ranks):
        monkeypatch.setattr(module, "ctypes", None)  # prctl, mallopt and the kernels all go through this
    monkeypatch.setattr(kernels, "_library", cache(kernels._library.__wrapped__))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    train.main(flags(tiny, tmp_path / "macos", max_steps=1))

    assert ranks.cores_each(1) == os.cpu_count()
    assert log(tmp_path / "macos")[0]["reward"] == log(tmp_path / "linux")[0]["reward"]
    error = relative_error(saved(tmp_path / "macos", "exp_avg"), saved(tmp_path / "linux", "exp_avg"))
    assert error == pytest.approx(0, abs=1e-4)
