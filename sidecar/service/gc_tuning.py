"""Keeps Python itself from pausing every stream at once. It changes settings of the whole process."""

import gc
import sys
import time

# A full collection takes a third of a second with 10,000 requests held, so it waits until there are few.
FEW_REQUESTS = 200
USUAL_SECONDS = 30.0
LATEST_SECONDS = 3600.0
_NEVER = 10**9


class GcTuning:
    def __init__(self) -> None:
        gc.freeze()  # what exists by now lives for good
        gc.set_threshold(5000, 4, _NEVER)
        sys.setswitchinterval(0.001)  # how long a busy thread may keep the event loop waiting
        self._collected = time.monotonic()

    def collect_if_due(self, requests: int) -> None:
        if time.monotonic() - self._collected > (USUAL_SECONDS if requests <= FEW_REQUESTS else LATEST_SECONDS):
            gc.collect()
            self._collected = time.monotonic()
