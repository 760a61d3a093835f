"""Finds events by comparing the service with how it was at the last look."""

import time

from sidecar.proxy.handler import Proxy
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.usage.events import Event, Kind


class Observer:
    def __init__(self, proxy: Proxy, driver: SchedulerDriver) -> None:
        self._proxy = proxy
        self._driver = driver
        self._unreported = [Event(time.time(), Kind.STARTED)]
        self._settings = proxy.settings
        self._pauses: set[str] = set()
        self._outages: set[str] = set()

    def new_events(self) -> list[Event]:
        now = time.time()
        pauses = {selection.text for selection, _ in self._proxy.tickets.pauses}
        outages = {outage.cause for outage in self._driver.outages}
        changes = {
            Kind.RELOADED: {""} if self._proxy.settings != self._settings else set(),
            Kind.RESUMED: self._pauses - pauses,
            Kind.PAUSED: pauses - self._pauses,
            Kind.RECOVERED: self._outages - outages,
            Kind.FAILING: outages - self._outages,
        }
        events = self._unreported + [
            Event(now, kind, name) for kind, names in changes.items() for name in sorted(names)
        ]
        self._unreported = []
        self._settings = self._proxy.settings
        self._pauses = pauses
        self._outages = outages
        return events
