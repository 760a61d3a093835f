"""Puts the proxy and everything around it together, and runs it until it is told to stop."""

import asyncio
import os
import secrets
import signal
import socket
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import aiohttp
import structlog
from aiohttp import web
from prometheus_client import CollectorRegistry

from sidecar import __version__
from sidecar.config.load import ConfigError
from sidecar.config.rules import policy_for
from sidecar.config.settings import Price, Settings
from sidecar.config.values import Address
from sidecar.protocol.text import Json, digest
from sidecar.proxy.chores import keep_running
from sidecar.proxy.handler import Proxy
from sidecar.proxy.inheritance import can_be_inherited
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.proxy.upstream.client import open_session
from sidecar.service import state_folder, state_repair, systemd
from sidecar.service.admin.endpoints import Endpoints
from sidecar.service.admin.keyless import Keyless
from sidecar.service.admin.metrics import Gauge, LiveMetrics, RequestMetrics
from sidecar.service.admin.pausing import Pausing
from sidecar.service.admin.recent_records import RecentRecords
from sidecar.service.admin.status import Status
from sidecar.service.application import application
from sidecar.service.connections import Connections
from sidecar.service.gc_tuning import GcTuning
from sidecar.service.handover.giving import hand_over, wait_until_still
from sidecar.service.handover.taking import take_over
from sidecar.service.listener import BACKLOG, address_of
from sidecar.service.log.request_line import log_request
from sidecar.service.page.routes import Page
from sidecar.service.recorder import Recorder
from sidecar.service.reload import Reloader, Source, require_startable
from sidecar.service.usage.observer import Observer
from sidecar.service.usage.store import UsageStore

if TYPE_CHECKING:
    from sidecar.service.cluster.sharing import Cluster

log = structlog.get_logger()

FIRST_POLL_SECONDS = 0.3  # an upstream that is slow to answer must not keep the proxy from starting


class Server:
    def __init__(self, settings: Settings, source: Source, session: aiohttp.ClientSession) -> None:
        self._folder = state_folder.folder()
        driver = SchedulerDriver(policy_for(settings))
        self._cluster = self._join_cluster(settings, driver) if settings.cluster.url else None

        registry = CollectorRegistry()
        recent = RecentRecords(driver.clock)
        keyless = Keyless(driver.clock)
        self._usage = UsageStore(self._folder / state_folder.USAGE, driver, self._price_of)
        self._recorder = Recorder(log_request, RequestMetrics(registry).add, recent.add, keyless.add, self._usage.add)

        proxy = Proxy(settings, session, driver, self._recorder.add, self._cluster.reserve if self._cluster else None)
        self._proxy = proxy
        self._usage.new_events = Observer(proxy, driver).new_events
        self._reloader = Reloader(source, proxy)
        self._status = Status(driver, proxy, recent, keyless)
        self._pausing = Pausing(self._folder / "pauses.json", proxy, driver)
        self._endpoints = Endpoints(
            proxy=proxy,
            driver=driver,
            status=self._status,
            metrics=LiveMetrics(registry, driver, proxy.health, self._gauges()),
            recorder=self._recorder,
            reloader=self._reloader,
            pausing=self._pausing,
            token_digest=digest(self._admin_token()),
            chores_status=self._chores_status,
        )

    async def run(self, sockets: list[socket.socket]) -> None:
        loop = asyncio.get_running_loop()
        stop_signals: asyncio.Queue[int] = asyncio.Queue()
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(stop_signal, stop_signals.put_nowait, stop_signal)
        loop.add_signal_handler(signal.SIGHUP, self._reloader.ask)
        routes = self._endpoints.routes() + Page(self._endpoints, self._folder / state_folder.USAGE).routes()
        runner = web.AppRunner(application(self._proxy, routes), shutdown_timeout=1)
        await runner.setup()
        assert runner.server
        await asyncio.gather(self._usage.restore(), self._pausing.restore(), self._first_poll())

        chores = [self._proxy.do_chores, self._reloader.watch, self._heartbeat]
        if self._cluster:
            chores.append(self._cluster.run)
        async with asyncio.TaskGroup() as group:
            group.create_task(keep_running(self._usage.keep_writing))  # it ends by itself, after its last write
            tasks = [group.create_task(keep_running(chore)) for chore in chores]
            connections = Connections(runner.server, lambda: self._proxy.settings.server.max_connections)
            await take_over(self._proxy, connections)
            servers = [await loop.create_server(connections.accept, sock=sock, backlog=BACKLOG) for sock in sockets]
            address = address_of(sockets[0])
            self._announce(address)
            repair = partial(state_repair.keep_filled, self._folder, self._stored_token, str(address.reachable))
            tasks.append(group.create_task(keep_running(repair)))
            await self._stop(servers, connections, hands_over=systemd.is_restart(await stop_signals.get()))
            await runner.cleanup()
            await self._flush()
            for task in tasks:
                task.cancel()

    async def _stop(self, servers: list[asyncio.Server], connections: Connections, hands_over: bool) -> None:
        """Those who wait are held until the very end, so that an SDK does not spend its retries on this process."""
        drain = self._proxy.drain
        systemd.notify("STOPPING=1")
        log.info("stopping: running answers may finish", waiting="handed over" if hands_over else "told to try again")
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, drain.hurry)
        await drain.begin(self._proxy.settings.server.drain_timeout, can_be_inherited if hands_over else None)
        await drain.wait()
        for server in servers:  # under systemd the socket stays open, and holds connections for our successor
            server.close()
        await wait_until_still(self._proxy, connections)
        if hands_over:
            hand_over(self._proxy, connections)
        await drain.refuse_the_rest()

    async def _flush(self) -> None:
        self._recorder.flush()
        self._usage.stop()
        if self._cluster:
            await self._cluster.flush()

    async def _first_poll(self) -> None:
        with suppress(Exception):  # the chore that polls goes on with it, and logs any fault
            await asyncio.wait_for(self._proxy.health.poll(), FIRST_POLL_SECONDS)

    async def _heartbeat(self) -> None:
        gc_tuning = GcTuning()
        while True:
            systemd.notify("WATCHDOG=1")
            systemd.notify(f"STATUS={self._status.tick()}")
            gc_tuning.collect_if_due(len(self._proxy.exchanges))
            await asyncio.sleep(1)

    def _price_of(self, model: str) -> Price | None:
        return self._proxy.settings.prices.get(model)

    def _gauges(self) -> list[Gauge]:
        gauges = [
            Gauge("queue_capacity", "Requests that may wait", lambda: self._proxy.settings.queue.capacity),
            Gauge("usage_store_ok", "1 while usage is being stored", lambda: not self._usage.problem),
            Gauge("config_ok", "1 if the file as saved is in force", lambda: not self._reloader.problem),
        ]
        cluster = self._cluster
        if cluster:
            gauges.append(Gauge("cluster_up", "1 while limits are shared through Valkey", lambda: not cluster.problem))
        return gauges

    def _chores_status(self) -> Json:
        chores = (self._reloader, self._usage, self._pausing, self._cluster)
        status: Json = {"problems": [chore.problem for chore in chores if chore and chore.problem]}
        status["config"] = str(self._reloader.path.absolute()) if self._reloader.path else None
        if self._cluster:
            status["cluster"] = self._cluster.status()
        return status

    def _join_cluster(self, settings: Settings, driver: SchedulerDriver) -> "Cluster":
        try:
            require_startable(settings)
        except ConfigError as error:
            log.error("the sidecar cannot start", problem=str(error))
            raise SystemExit(2) from None
        from sidecar.service.cluster.sharing import Cluster  # here, so that one machine needs none of it

        return Cluster(settings.cluster, driver, self._folder)

    def _admin_token(self) -> str:
        variable = self._proxy.settings.admin.token_env
        try:
            self._stored_token = state_folder.admin_token(self._folder)
        except OSError as error:
            log.error("the state folder cannot be written", folder=str(self._folder), problem=error.strerror)
            self._stored_token = secrets.token_urlsafe(32)
        return os.environ[variable].strip() if variable else self._stored_token

    def _announce(self, address: Address) -> None:
        try:
            (self._folder / state_folder.ADDRESS).write_text(f"{address.reachable}\n")
        except OSError as error:
            log.warning("`status` will need --config: the address was not stored", problem=error.strerror)
        limits = "; ".join(self._proxy.tickets.rules.describe())
        log.info("rate limit configuration loaded", limits=limits, keys=len(self._proxy.settings.auth.keys))
        log.info("serving", listen=str(address), upstream=self._proxy.health.url, version=__version__)
        systemd.notify("READY=1")


async def serve(settings: Settings, source: Source, sockets: list[socket.socket]) -> None:
    async with open_session() as session:
        await Server(settings, source, session).run(sockets)
