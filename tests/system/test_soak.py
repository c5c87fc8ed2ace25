"""A short soak. soak.py runs a long one."""

import json
import subprocess
import sys
from pathlib import Path


def test_a_short_soak():
    """In a process of its own, where no other test has started CUDA."""
    options = "--seconds=6", "--clients=4", "--restart-seconds=1.3"
    command = [sys.executable, Path(__file__).with_name("soak.py"), *options]
    tally = json.loads(subprocess.check_output(command, text=True).partition(":")[2])
    assert tally["stops"] and tally["parks"] and tally["handovers"]
