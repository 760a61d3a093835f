"""Replays under several configurations at once, each in a process of its own."""

import multiprocessing
import signal
from collections.abc import Callable, MutableSequence, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import cast

from sidecar.config.settings import Settings
from sidecar.replay.driver import replay
from sidecar.replay.figures import Ending
from sidecar.replay.recording import Recording

PROGRESS_SECONDS = 0.1


def replay_all(
    recording: Recording, configurations: Sequence[Settings], on_progress: Callable[[int], None]
) -> list[list[Ending]]:
    """`on_progress` is told how many calls have ended in all. Raises EOFError if a process dies."""
    context = multiprocessing.get_context("fork")  # so that the recording need not be sent
    counts = cast(MutableSequence[int], context.RawArray("q", len(configurations)))
    pipes = []
    for index, settings in enumerate(configurations):
        ours, theirs = context.Pipe(duplex=False)
        count = partial(counts.__setitem__, index)
        context.Process(target=_work, args=(recording, settings, count, ours, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    results = []
    for pipe in pipes:
        while not wait([pipe], PROGRESS_SECONDS):
            on_progress(sum(counts))
        results.append(pipe.recv())
    return results


def _work(
    recording: Recording, settings: Settings, count: Callable[[int], None], reader: Connection, writer: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    reader.close()  # or it would write for ever once the parent had been killed
    with suppress(BrokenPipeError):
        writer.send(replay(recording, settings, count))
