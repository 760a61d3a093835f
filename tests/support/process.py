"""The sidecar as users run it: the real entry point in a process of its own."""

import asyncio
import hashlib
import json
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from sidecar.simulation.ollama import CHAT_MODEL

COMMAND = (sys.executable, "-m", "sidecar")


def chat(tokens=3, text="hello", model=CHAT_MODEL, stream=False, **options):
    """A body that Ollama's chat, OpenAI's and Anthropic's all accept."""
    return {
        "model": model,
        "messages": [{"role": "user", "content": text}],
        "stream": stream,
        "max_tokens": tokens,
        "options": {"num_predict": tokens, **options},
    }


def user(name):
    return {"X-User-ID": name}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def key_entry(name, extra=""):
    """A line for `auth.keys`. The key itself is `NAME-secret`."""
    return f"{{name: {name}, sha256: {hashlib.sha256(f'{name}-secret'.encode()).hexdigest()}, {extra}}}"


async def until(condition, timeout=20):
    """Waits for a plain or async function to return something true, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result := await result if asyncio.iscoroutine(result) else result:
            return result
        assert time.monotonic() < deadline, "the condition did not come true"
        await asyncio.sleep(0.01)


async def command(*arguments, env=None):
    """Runs a subcommand to its end: (exit code, stdout, stderr)."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *COMMAND, *map(str, arguments), stdout=pipe, stderr=pipe, env={**os.environ, **(env or {})}
    )
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


class Sidecar:
    def __init__(self, folder, config, upstream, env=None, listen="127.0.0.1:0", wrapper=(), pass_fds=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.config, self.state = folder, folder / "config.yaml", folder / "state"
        self.config.write_text(config)
        self.env = {"STATE_DIRECTORY": str(self.state), **(env or {})}
        self._command = (
            *wrapper,
            *COMMAND,
            "serve",
            "--config",
            self.config,
            "--listen",
            listen,
            "--upstream",
            upstream,
        )
        self._lines, self._output = [], None
        self._pass_fds = pass_fds
        self.http = None

    async def start(self):
        with (self.folder / "log").open("wb") as log:
            self.process = await asyncio.create_subprocess_exec(
                *self._command, stdout=log, env=os.environ | self.env, pass_fds=self._pass_fds
            )
        self._output = (self.folder / "log").open("rb")
        await until(lambda: self.lines("serving") or self.process.returncode is not None)
        assert self.process.returncode is None, "the sidecar did not start"
        self.address = self.lines("serving")[0]["listen"]
        self.url, self.port = f"http://{self.address}", int(self.address.rpartition(":")[2])
        self.admin = bearer((self.state / "admin-token").read_text().strip())
        self.http = aiohttp.ClientSession(
            self.url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=120)
        )
        return self

    async def close(self):
        if self.http:
            await self.http.close()
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()
        self.lines("")
        self._output.close()

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *error):
        await self.close()

    @property
    def log(self):
        while not self._output.closed and (line := self._output.readline()):
            if not line.endswith(b"\n"):
                self._output.seek(-len(line), os.SEEK_CUR)
                break
            self._lines.append(json.loads(line))
        return self._lines

    def lines(self, event="request", **fields):
        return [line for line in self.log if event in line["event"] and fields.items() <= line.items()]

    async def logged(self, event="request", **fields):
        """The newest such line, once there is one."""
        if event == "request":
            return (await until(lambda: [line for line in self.lines(**fields) if "route" in line]))[-1]
        return (await until(lambda: self.lines(event, **fields)))[-1]

    async def post(self, body=None, path="/api/chat", headers=None):
        """The response, with its body already read."""
        payload = {"data": body} if isinstance(body, bytes) else {"json": chat() if body is None else body}
        response = await self.http.post(path, headers=headers, **payload)
        await response.read()
        return response

    def send(self, *arguments, **options):
        """`post` in the background. Cancelling the task hangs up."""
        return asyncio.create_task(self.post(*arguments, **options))

    async def status(self):
        async with self.http.get("/api/v1/admin/rate-limit/status", headers=self.admin) as response:
            return await response.json()

    async def reaches(self, running, waiting):
        async def is_there():
            status = await self.status()
            return (len(status["running"]), len(status["waiting"])) == (running, waiting) and status

        return await until(is_there)

    async def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        async with self.http.get("/metrics", headers=self.admin) as response:
            families = text_string_to_metric_families(await response.text())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def memory(self, field="VmRSS"):
        """In MB, on Linux."""
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024

    async def reconfigure(self, config):
        before = len(self.lines("configuration reloaded"))
        self.config.write_text(config)
        return (await until(lambda: self.lines("configuration reloaded")[before:]))[-1]
