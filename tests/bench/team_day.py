"""A team's day, with and without preemption, against the people having the GPU to themselves. All of it is simulated.

./run bench team_day [--first SEED] [--days N]
"""

import argparse
import random
from itertools import product
from multiprocessing import Pool

from sidecar.simulation.engine import DEFAULT_RAM_TOKENS
from tests.support import team_day
from tests.support.virtual import run

GENERATIONS = {"0.24": None, "0.30 and later": DEFAULT_RAM_TOKENS}
WAYS = ({"has_machines": False, "direct": True}, {"preempt": False}, {})


def play(seed, people, ram_tokens, way):
    return run(team_day.play(seed, people, ram_tokens, **way))


def together(days):
    waits = [wait for day in days for wait in day.first_tokens]
    return team_day.Day(
        waits, sum(day.machine_tokens for day in days), sum(day.wasted_share for day in days) / len(days)
    )


def main(first, days):
    print(f"Seeds {first} to {first + days - 1}. A person's first token in seconds, as median and p90.")
    print("| Ollama | People | The people alone | No preemption | Preemption | Machines' work | GPU time thrown away |")
    with Pool() as pool:
        for generation, people in product(GENERATIONS, (3, 6)):
            cases = [
                [(seed, people, GENERATIONS[generation], way) for seed in range(first, first + days)] for way in WAYS
            ]
            alone, without, ours = (together(pool.starmap(play, case)) for case in cases)
            waits = " | ".join(f"{day.median:.1f}, {day.p90:.1f}" for day in (alone, without, ours))
            work = ours.machine_tokens / without.machine_tokens
            print(f"| {generation} | {people} | {waits} | {work:.0%} | {ours.wasted_share:.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--first", type=int, default=random.randrange(10_000, 10**8))
    parser.add_argument("--days", type=int, default=10)
    main(**vars(parser.parse_args()))
