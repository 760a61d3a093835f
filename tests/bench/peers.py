"""What the sidecar is measured against. Each is an async context manager that yields something with a url."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from tests.support import needs
from tests.support.process import Sidecar, until

NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/errors;
events {{ worker_connections 4096; }}
http {{
    access_log {folder}/access; client_body_temp_path {folder}/bodies; client_max_body_size 0;
    limit_req_zone $http_x_user_id zone=callers:1m rate={rate}r/s;
    upstream ollama {{ server {upstream}; keepalive 64; }}
    server {{
        listen 127.0.0.1:{port}; keepalive_requests 1000000;
        location / {{
            limit_req zone=callers burst=10000 {delay};
            proxy_pass http://ollama; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_set_header Host localhost; proxy_buffering off; proxy_request_buffering off; proxy_read_timeout 1h;
        }}
    }}
}}
"""
HAPROXY = """
global
    nbthread 1
    maxconn 4096
    log stdout format raw local0
defaults
    mode http
    log global
    option httplog
    option http-no-delay
    option abortonclose
    timeout connect 5s
    timeout client 1h
    timeout server 1h
    timeout queue 1h
listen ollama
    bind 127.0.0.1:{port}
    http-request set-priority-class int(-1) if {{ req.hdr(X-User-ID) -m beg chat }}
    server gpu {upstream} maxconn {slots}
"""
LITELLM = """
model_list:
  - model_name: "qwen3:32b"
    litellm_params: {{model: "openai/qwen3:32b", api_base: "{upstream}/v1", api_key: x}}
"""


@asynccontextmanager
async def _serving(command, config="", env=None, **fields):
    """`command` is called with the port and the path of the filled-in configuration."""
    port = needs.free_port()
    with TemporaryDirectory() as folder, (Path(folder) / "output").open("wb") as output:
        (path := Path(folder) / "config.yaml").write_text(config.format(port=port, folder=folder, **fields))
        process = await asyncio.create_subprocess_exec(
            *map(str, command(port, path)),
            stdout=output,
            stderr=output,
            env=os.environ | (env or {}),
            start_new_session=True,
        )

        async def accepts():
            assert process.returncode is None, Path(output.name).read_text()
            with suppress(OSError):
                (await asyncio.open_connection("127.0.0.1", port))[1].close()
                return True

        try:
            await until(accepts, timeout=180)
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", process=process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


@asynccontextmanager
async def alone(upstream):
    yield SimpleNamespace(url=upstream, process=None)


@asynccontextmanager
async def sidecar(upstream, config="{}"):
    with TemporaryDirectory() as folder:
        async with Sidecar(Path(folder), config, upstream) as running:
            yield running


def nginx(upstream, rate=None):
    """Holds each caller to `rate` requests a second."""
    fields = {"upstream": upstream.removeprefix("http://"), "rate": rate or 10**6, "delay": "" if rate else "nodelay"}
    return _serving(lambda port, path: (needs.program("nginx"), "-e", "stderr", "-c", path), NGINX, **fields)


def haproxy(upstream, slots=1):
    """A queue with exactly Ollama's slots, in which chat has priority by name."""
    fields = {"upstream": upstream.removeprefix("http://"), "slots": slots}
    return _serving(lambda port, path: (needs.program("haproxy"), "-db", "-f", path), HAPROXY, **fields)


def litellm(upstream, program, key):
    env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "LITELLM_MASTER_KEY": key}
    return _serving(
        lambda port, path: (program, "--config", path, "--host", "127.0.0.1", "--port", port),
        LITELLM,
        env,
        upstream=upstream,
    )


def module(name, *arguments):
    """One of the servers in this folder."""
    return _serving(lambda port, path: (sys.executable, "-m", f"tests.bench.{name}", port, *arguments))


def cpu_seconds(server):
    """Of all its threads, from Linux's scheduler."""
    threads = Path(f"/proc/{server.process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9
