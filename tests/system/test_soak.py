"""A short soak. soak.py runs a long one."""

import soak


def test_a_short_soak():
    tally = soak.run(seconds=6, clients=4, restart_seconds=1.3)
    assert tally["stops"] and tally["parks"] and tally["handovers"]
