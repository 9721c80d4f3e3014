"""The means that the manual quotes for compile time."""

import pytest

from benchmarks.compile_time import summary


def timed(theirs, ours):
    return {"cold torch": theirs, "cold lab": ours, "warm torch": 3.0, "warm lab": 1.0}


@pytest.mark.parametrize("lost", [timed(20.0, -1.0), timed(20.0, 0.0), timed(-1.0, 1.0), timed(-4.0, -1.0)])
def test_a_time_lost_in_noise_is_named_and_left_out_of_the_mean(lost):
    results = {"quick": timed(8.0, 1.0), "noisy": lost, "slow": timed(2.0, 1.0)}
    cold = summary(results, "cold")
    assert cold.startswith("cold: our speed is 4.0, and 2.0 at worst. Left out")
    assert cold.endswith(": noisy.")
    assert summary(results, "warm") == "warm: our speed is 3.0, and 3.0 at worst."


def test_no_mean_is_given_when_nothing_was_measured():
    cold = summary({"noisy": timed(20.0, -1.0)}, "cold")
    assert "our speed" not in cold
    assert cold.endswith(": noisy.")
