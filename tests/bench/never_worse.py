"""Random teams in virtual time, through the sidecar and directly. All of it is simulated.

./run bench never_worse [--first SEED] [--count N] [--control]

The control is Ollama alone against itself, with every member arriving up to a second later.
"""

import argparse
import gc
import random
from multiprocessing import Pool
from statistics import median

from tests.support import teams
from tests.support.virtual import run

FIGURES = {
    "lost": ("Requests lost", "lost", max),
    "time": ("Time for the same work, as a ratio", "time_ratio", max),
    "waste": ("Thrown away by preemption besides, as a share", "waste", max),
    "p95": ("Seconds added to people's p95 first token", "p95_added", max),
    "share": ("A steady caller's share, of what it is due", "least_share", min),
}


def compare_with_itself(seed):
    team = teams.random_team(seed)
    return teams.compare(seed, run(teams.play(team, direct=True, delay=1.0)), run(teams.play(team, direct=True)))


def summary(comparisons, mark):
    _, field, worst_of = FIGURES[mark]
    worst = worst_of(comparisons, key=lambda comparison: getattr(comparison, field))
    middle = median(getattr(comparison, field) for comparison in comparisons)
    misses = sum(mark in comparison.faults for comparison in comparisons)
    return f"{middle:.2f} | {getattr(worst, field):.2f} (seed {worst.seed}) | {misses}"


def main(first, count, control):
    gc.set_threshold(20_000)
    with Pool() as pool:
        compare = compare_with_itself if control else teams.compare_with_ollama_alone
        comparisons = pool.map(compare, range(first, first + count), 1)
    print(f"Seeds {first} to {first + count - 1}")
    print("| Figure | Median | Worst | Seeds that miss |")
    for mark, (name, _, _) in FIGURES.items():
        print(f"| {name} | {summary(comparisons, mark)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--first", type=int, default=random.randrange(10_000, 10**8))
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--control", action="store_true")
    main(**vars(parser.parse_args()))
