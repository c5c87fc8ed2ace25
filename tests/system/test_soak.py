"""A short soak. soak.py runs a long one."""

import soak


def test_a_short_soak():
    tally = soak.run(seconds=6, clients=4, handover_seconds=2)
    assert tally["handovers"] and tally["kills"] and tally["small"] and tally["names"]
