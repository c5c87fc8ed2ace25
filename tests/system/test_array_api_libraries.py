"""scikit-learn and SciPy give NumPy's results on gpuops.numpy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PRIVATE


@pytest.fixture(scope="module")
def outcomes(daemon):
    env = os.environ | {"GPUOPS_SOCKET": daemon.socket, "PYTHONPATH": str(PRIVATE / "python")}
    command = [sys.executable, Path(__file__).with_name("array_api_libraries.py")]
    return json.loads(subprocess.check_output(command, env=env, timeout=280))


@pytest.mark.parametrize("group", ["estimators", "metrics", "fft", "stats", "special"])
def test_results_are_numpys(outcomes, group):
    failures = [f"{name}\n{failure}" for name, failure in outcomes[group].items() if failure]
    assert outcomes[group] and not failures, "\n".join(failures)
