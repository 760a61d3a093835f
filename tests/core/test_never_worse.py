"""Random teams, through the sidecar and directly. `./run bench never_worse` runs a thousand.

A team's day is chaotic: let its members arrive up to a second later, and Ollama alone misses the marks against itself
on a quarter of the seeds. So the marks hold here for the teams together, and for each team with a margin.
"""

from functools import cache
from statistics import median

import pytest

from tests.support.teams import compare_with_ollama_alone

pytestmark = pytest.mark.xdist_group("teams")
SEEDS = range(36)
comparison_of = cache(compare_with_ollama_alone)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_team_loses_a_request_or_is_much_worse_off(seed):
    comparison = comparison_of(seed)
    assert comparison.lost <= 0
    assert comparison.time_ratio <= 1.1
    assert comparison.least_share >= 0.3


@pytest.mark.parametrize(("mark", "most_misses"), [("time", 1), ("share", 1), ("p95", len(SEEDS) // 4)])
def test_the_marks_are_missed_no_more_often_than_by_ollama_against_itself(mark, most_misses):
    assert sum(mark in comparison_of(seed).faults for seed in SEEDS) <= most_misses


def test_the_usual_team_is_better_off():
    assert median(comparison_of(seed).time_ratio for seed in SEEDS) < 1
    assert median(comparison_of(seed).p95_added for seed in SEEDS) < -1
