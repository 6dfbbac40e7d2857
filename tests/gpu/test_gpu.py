"""The stand-in for a GPU changes PyTorch for good, so its tests run in a process of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT
from torch.utils import backend_registration

pytestmark = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend") or torch.cuda.is_available(),
    reason="the stand-in needs a recent PyTorch, and no real GPU. `make gpu-check` tests a real one.",
)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("file", "marks"),
    [
        ("one_process.py", "not slow"),
        pytest.param("one_process.py", "slow", marks=slow),
        pytest.param("clusters.py", "", marks=slow),
    ],
)
@pytest.mark.timeout(1500)
def test_on_the_stand_in(tmp_path, file, marks):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            Path(__file__).with_name(file),
            "-m",
            marks,
            "--basetemp",
            tmp_path / "t",
        ],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests" / "stand_in")},
        capture_output=True,
        text=True,
        timeout=1400,
    )
    assert done.returncode == 0, done.stdout[-20_000:]


@slow
@pytest.mark.timeout(1500)
def test_gpu_check_passes_on_the_stand_in_and_says_that_it_is_no_gpu(tmp_path):
    script, report = ROOT / "benchmarks" / "gpu_check.py", tmp_path / "report.md"
    done = subprocess.run([sys.executable, script, "--out", report], capture_output=True, text=True, timeout=1400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The CUDA path is still untested" in report.read_text()
    assert json.loads(done.stdout.splitlines()[-1])["failed"] == []
