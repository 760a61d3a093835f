"""How near `replay` comes to what a real Ollama gave, and how long it takes for a week.

./run bench replay accuracy [--only TEXT] [--seed N] [--rounds N] [--cold] [--what-if] [--simulated] [--keep FOLDER]
./run bench replay speed [--requests N]

`accuracy` records each mix and replays it under the same configuration. With --what-if it also records the mix under
another, and compares each recording with the other's replay under its configuration.
Recordings in the --keep folder are used again.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from sidecar.config.load import parse
from sidecar.simulation.engine import Profile
from tests.support import continuing_models, history, replays, team_day
from tests.support.mixes import MIXES
from tests.support.process import COMMAND, Sidecar
from tests.support.real_ollama import RealOllama
from tests.support.virtual import run

WEEK = 7 * 86_400


def record_really(mix, sections, flags, folder):
    async def play(ollama):
        async with Sidecar(folder, json.dumps(sections), ollama.url) as sidecar:
            client = replays.RealClient(sidecar)
            if not flags.cold:
                await client.warm_up()
            await mix.play(client, flags.seed, flags.rounds)
            sidecar.process.terminate()  # which writes the last rows
            await sidecar.process.wait()

    if not folder.exists():
        most_models = {"OLLAMA_MAX_LOADED_MODELS": "1"} if mix.holds_one_model else {}
        with RealOllama(OLLAMA_NUM_PARALLEL=str(mix.slots), **most_models) as ollama:
            continuing_models.make(ollama)
            asyncio.run(play(ollama))
    return replays.read_recording(folder / "state" / "usage.sqlite3")


def record_simulated(mix, sections, flags, folder):
    return replays.simulated(mix, sections, flags.seed, flags.rounds, flags.cold)


def pace(recording):
    """Two recordings can be compared only if the machine was as fast for both."""
    entries = [call.entry for call in recording.calls if call.entry.output_ms and call.entry.output_tokens]
    return f"{sum(e.output_ms for e in entries) / sum(e.output_tokens for e in entries):.0f} ms a token"


def compare(title, real, replayed, misses):
    print(f"\n{title} (load average now {os.getloadavg()[0]:.1f})")
    print("| Caller | Requests | Median | replayed | p95 | replayed | Refused | replayed |")
    for caller, was in sorted(real.items()):
        now = replayed[caller]
        cells = [caller, sum(was.outcomes.values())]
        for recorded, simulated in ((was.median_wait, now.median_wait), (was.p95_wait, now.p95_wait)):
            misses.append(not replays.is_near(simulated, recorded))
            cells += [recorded, f"{simulated}{' MISS' * misses[-1]}"]
        print("|", " | ".join(map(str, (*cells, was.refused, now.refused))), "|", flush=True)


def accuracy(flags, folder):
    seed, simulated = flags.seed, flags.simulated
    print(f"Seed {seed}, on {'the simulator' if simulated else 'a real Ollama'}. Waits are in seconds.")
    record = record_simulated if simulated else record_really
    settings = replays.keyless if simulated else lambda sections: parse(json.dumps(sections).encode())
    misses = {"The same configuration": [], "What if": []}
    for name, mix in MIXES.items():
        if flags.only not in name:
            continue
        cases = [(mix.sections, record(mix, mix.sections, flags, folder / f"{name} {seed}"))]
        if flags.what_if and mix.other_sections is not None:
            cases.append((mix.other_sections, record(mix, mix.other_sections, flags, folder / f"{name} {seed} other")))
        for (sections, truth), (_, source) in product(cases, repeat=2):
            title = f"{name}, under {json.dumps(sections)}, at {pace(truth)}"
            if source is not truth:
                title += f": what if, from the other recording at {pace(source)}"
            missed = misses["The same configuration" if source is truth else "What if"]
            compare(title, replays.figures(truth), replays.figures(source, settings(sections)), missed)
    print()
    for case, missed in misses.items():
        near = f"within {replays.TOLERANCE:.0%} or {replays.LEAST_SECONDS} s"
        print(f"{case}: {missed.count(False)} of {len(missed)} figures are {near}.")


def busy_hours(seed, hours=3):
    """Six people, two agents and a batch, which keep a simulated GPU busy and never let its queue empty."""

    async def play():
        world = replays.keyless_world(
            Profile(output_rate=90, handling_seconds=0.05, continues=True, default_context=20_480)
        )
        roles = [(team_day.person, f"person{n}") for n in range(6)] + [(team_day.agent, f"agent{n}") for n in range(2)]
        roles += [(team_day.batch_worker, f"worker{n}") for n in range(8)]
        tasks = [asyncio.create_task(role(world, name, random.Random(f"{seed}{name}"))) for role, name in roles]
        await asyncio.sleep(hours * 3600)
        for task in tasks:
            task.cancel()
        await asyncio.sleep(60)
        return replays.entries_of(world, origin=0)

    return run(play())


def speed(requests, seed, folder):
    stretch = busy_hours(seed)
    length = max(entry.ended for entry in stretch)
    starts = [time.time() - WEEK + length * n for n in range(requests // len(stretch) + 1)]
    week = [e._replace(arrived=e.arrived + start, ended=e.ended + start) for start in starts for e in stretch]
    history.write(folder / "usage.sqlite3", week[:requests])
    (folder / "other.yaml").write_text("rateLimiting: {global: {rate: 0.05, burst: 5, tokensPerDay: 5000000}}")
    print(
        f"{requests:,} simulated requests, in {length * requests / len(stretch) / 86_400:.1f} days with no idle time."
    )
    began, before = time.perf_counter(), os.times()
    arguments = ("replay", "--since", "8d", "--config", folder / "other.yaml")
    subprocess.run([*COMMAND, *arguments], env=os.environ | {"STATE_DIRECTORY": str(folder)}, check=True)
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    print(f"\nIt took {time.perf_counter() - began:.1f} s, and {cpu:.1f} s of CPU, at load {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=("accuracy", "speed"))
    parser.add_argument("--only", default="")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--cold", action="store_true", help="begin with no model loaded or proved")
    parser.add_argument("--what-if", action="store_true")
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--requests", type=int, default=50_000)
    flags = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if flags.what == "speed":
            speed(flags.requests, flags.seed, Path(scratch))
        else:
            accuracy(flags, flags.keep or Path(scratch))
