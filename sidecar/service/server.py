"""Puts the proxy and everything around it together, and runs it until it is told to stop."""

import asyncio
import os
import secrets
import signal
import socket
from typing import TYPE_CHECKING, Any

import aiohttp
import structlog
from aiohttp import web

from sidecar import __version__
from sidecar.config.settings import Settings
from sidecar.config.values import Address
from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.proxy import headers
from sidecar.proxy.exchange import Record
from sidecar.proxy.handler import Proxy
from sidecar.proxy.intake import defer_continue
from sidecar.proxy.upstream import open_session
from sidecar.service import listener, logs, state, systemd
from sidecar.service.endpoints import Endpoints
from sidecar.service.metrics import Metrics
from sidecar.service.pauses import Collector
from sidecar.service.recorder import Recorder
from sidecar.service.reload import Reloader, Source
from sidecar.service.status import Status
from sidecar.service.usage import Usage

if TYPE_CHECKING:
    from sidecar.service.cluster import Cluster

log = structlog.get_logger()

HANDLER_ARGS = {
    "handler_cancellation": True,  # a client that leaves frees its place at once
    "auto_decompress": False,
    "access_log": None,
    "keepalive_timeout": 120,  # longer than Go's 90 s, so that the client is the one to close
    "max_line_size": 32 << 10,
    "max_field_size": 32 << 10,
    "max_headers": 128,
}


class Server:
    def __init__(self, settings: Settings, source: Source, session: aiohttp.ClientSession) -> None:
        self._folder = state.folder()
        self.recorder = Recorder()
        self.proxy = Proxy(settings, session, self.recorder.add)
        self.status = Status(self.proxy)
        self.metrics = Metrics(self.proxy)
        self.usage = Usage(self._folder / state.USAGE, self.proxy.gate.scheduler.quotas)
        self.recorder.readers += [logs.request, self.metrics.add, self.status.add, self._add_usage]
        self.reloader = Reloader(source, self.proxy)
        self.metrics.add_gauge("usage_store_ok", "1 while usage is being stored", lambda: not self.usage.problem)
        self.metrics.add_gauge("config_ok", "1 if the file as saved is in force", lambda: not self.reloader.problem)
        self.cluster = self._join_cluster() if settings.cluster.url else None

    def application(self) -> web.Application:
        app = web.Application(handler_args=HANDLER_ARGS)
        own = Endpoints(
            self.proxy, self.status, self.metrics, self.recorder, self.reloader, self._admin_token(), self._health
        )
        app.add_routes(own.routes())
        for path in (*MODEL_ROUTES, "/{path:(?s:.*)}"):  # the last takes all; the others are only found faster
            app.router.add_route("*", path, self.proxy.handle, expect_handler=defer_continue)
        app.on_response_prepare.append(headers.drop_defaults)
        return app

    async def run(self, sockets: list[socket.socket]) -> None:
        loop, proxy, stop = asyncio.get_running_loop(), self.proxy, asyncio.Event()
        cluster = self.cluster
        for number, action in (
            (signal.SIGTERM, stop.set),
            (signal.SIGINT, stop.set),
            (signal.SIGHUP, self.reloader.ask),
        ):
            loop.add_signal_handler(number, action)
        runner = web.AppRunner(self.application(), shutdown_timeout=1)
        await runner.setup()
        assert runner.server
        await asyncio.gather(self.usage.restore(proxy.admission.rules.limits), proxy.catalog.start())

        async with asyncio.TaskGroup() as group:  # if a chore fails, so does the service, and systemd restarts it
            group.create_task(self.usage.keep_writing())
            chores = [proxy.watch(), self.reloader.watch(), self._heartbeat(), *([cluster.run()] if cluster else [])]
            tasks = [group.create_task(chore) for chore in chores]
            doorman = listener.Doorman(runner.server, lambda: proxy.settings.server.max_connections)
            servers = [await loop.create_server(doorman, sock=sock, backlog=listener.BACKLOG) for sock in sockets]
            self._announce(Address(*servers[0].sockets[0].getsockname()[:2]))
            await stop.wait()

            systemd.notify("STOPPING=1")
            log.info("stopping: running answers may finish, and waiting requests are told to try again")
            loop.add_signal_handler(signal.SIGINT, proxy.hurry)
            for server in servers:  # under systemd the socket stays open, and holds connections for our successor
                server.close()
            await asyncio.sleep(0.1)  # a connection that was just accepted has yet to send its request
            await proxy.drain()
            await runner.cleanup()
            self.recorder.flush()
            self.usage.stop()
            if cluster:
                await cluster.flush()
            for task in tasks:
                task.cancel()

    def _add_usage(self, record: Record) -> None:
        self.usage.add(record, self.proxy.settings.prices.get(record.model))

    def _health(self) -> dict[str, Any]:
        cluster = self.cluster
        problems = (self.reloader.problem, self.usage.problem, cluster and cluster.problem)
        return {"problems": list(filter(None, problems))} | ({"cluster": cluster.status()} if cluster else {})

    def _join_cluster(self) -> "Cluster":
        try:
            from sidecar.service.cluster import Cluster  # here, so that one machine needs none of it

            cluster = Cluster(self.proxy, self._folder)
        except ModuleNotFoundError as error:
            log.error("cluster.url needs an extra: pip install '.[valkey]' in the checkout", missing=error.name)
            raise SystemExit(2) from None
        self.metrics.add_gauge("cluster_up", "1 while limits are shared through Valkey", lambda: not cluster.problem)
        return cluster

    def _admin_token(self) -> str:
        variable = self.proxy.settings.admin.token_env
        try:
            stored = state.admin_token(self._folder)
        except OSError as error:
            log.error("the state folder cannot be written", folder=str(self._folder), problem=error.strerror)
            stored = secrets.token_urlsafe(32)
        return os.environ[variable].strip() if variable else stored

    def _announce(self, address: Address) -> None:
        try:
            (self._folder / state.ADDRESS).write_text(f"{address.reachable}\n")
        except OSError as error:
            log.warning("`status` will need --config: the address was not stored", problem=error.strerror)
        limits = "; ".join(self.proxy.admission.rules.describe())
        log.info("rate limit configuration loaded", limits=limits, keys=len(self.proxy.settings.auth.keys))
        log.info("serving", listen=str(address), upstream=self.proxy.upstream.url, version=__version__)
        systemd.notify("READY=1")

    async def _heartbeat(self) -> None:
        collector = Collector()
        while True:
            systemd.notify("WATCHDOG=1", f"STATUS={self.status.tick()}")
            collector.tick(len(self.proxy.exchanges))
            await asyncio.sleep(1)


async def serve(settings: Settings, source: Source, sockets: list[socket.socket]) -> None:
    async with open_session() as session:
        await Server(settings, source, session).run(sockets)
