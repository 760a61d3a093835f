"""An event loop whose clock jumps to the next timer, and a network that exists only in memory."""

import asyncio
import errno
import functools
import selectors
from contextlib import AsyncExitStack

import aiohttp

LONGEST_RUN = 200_000


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: everything waits, and no timer is set"
        self.now += timeout
        assert self.now < LONGEST_RUN, "days have passed: some request never ends"
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_JumpingSelector())
        self.clean_up = AsyncExitStack()

    def time(self):
        return self._selector.now

    def run_in_executor(self, executor, function, *arguments):
        """The clock would not wait for a thread."""

        async def here():
            return function(*arguments)

        return self.create_task(here())


def run(coroutine):
    async def and_clean_up():
        async with asyncio.get_running_loop().clean_up:
            return await coroutine

    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(and_clean_up())


def virtual(test):
    """Runs an async test in virtual time."""

    @functools.wraps(test)
    def plain(*arguments, **options):
        run(test(*arguments, **options))

    return plain


def now():
    return asyncio.get_running_loop().time()


class _End(asyncio.Transport):
    """One end of a connection that takes no time and has no limit."""

    def __init__(self, protocol):
        super().__init__({"peername": ("192.0.2.1", 1), "sockname": ("192.0.2.2", 80)})
        self.protocol = protocol
        self.other = None
        self._is_closing = False
        self._soon = asyncio.get_running_loop().call_soon

    def write(self, data):
        self._soon(self.other.receive, bytes(data))

    def receive(self, data):
        if not self._is_closing:
            self.protocol.data_received(data)

    def close(self):
        if not self._is_closing:
            self._is_closing = True
            self._soon(self.protocol.connection_lost, None)
            self._soon(self.other.close)

    abort = close

    def is_closing(self):
        return self._is_closing

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        pass

    resume_reading = pause_reading


class Network:
    def __init__(self):
        self.servers = {}  # by host name: makes the protocol for a new connection
        self.black_holes = set()  # host names to which a connection is never made, nor refused

    def connector(self):
        return _Connector(self)


class _Connector(aiohttp.BaseConnector):
    def __init__(self, network):
        super().__init__(limit=0)
        self._network = network

    async def _create_connection(self, request, traces, timeout):
        if request.host in self._network.black_holes:
            await asyncio.sleep(timeout.sock_connect)
            raise aiohttp.ConnectionTimeoutError
        if request.host not in self._network.servers:
            raise aiohttp.ClientConnectorError(request.connection_key, OSError(errno.ECONNREFUSED, "refused"))
        client, server = _End(self._factory()), _End(self._network.servers[request.host]())
        client.other, server.other = server, client
        for end in (server, client):
            end.protocol.connection_made(end)
        return client.protocol
