"""A real Ollama gives the same answers through the sidecar as directly."""

import asyncio
import json
import re
import shutil

import pytest

from tests.support import real_clients
from tests.support.process import until
from tests.support.real_clients import CALLS, NODE, Failed, Question, ask_each, ollama_client, openai_client
from tests.support.real_ollama import EMBEDDER, TERSE, RealOllama
from tests.support.wire import exchange

pytestmark = [pytest.mark.xdist_group("real"), pytest.mark.filterwarnings("ignore:deprecated$")]

SAYS = {"messages": [{"role": "user", "content": "Say hi"}], "max_tokens": 3, "options": {"num_predict": 3}}
GENERATING = {
    "/api/chat": SAYS,
    "/api/generate": {"prompt": "Say hi", "options": {"num_predict": 3}},
    "/v1/chat/completions": SAYS,
    "/v1/completions": {"prompt": "Say hi", "max_tokens": 3},
    "/v1/responses": {"input": "Say hi", "max_output_tokens": 3},
    "/v1/messages": SAYS,
}
EMBEDDING = {
    "/api/embed": {"input": ["one", "and two"]},
    "/api/embeddings": {"prompt": "one"},
    "/v1/embeddings": {"input": "one"},
}
OURS = re.compile(
    r"x-queue-.*|x-ratelimit-.*|x-request-id|server-timing|x-accel-buffering|access-control-expose-headers"
)
# What differs between two direct calls too: ids, times and durations, and with them the length.
UNSTABLE = re.compile(rb'("(?:id|item_id|request_id|created|created_at|completed_at|\w+_duration)"):("[^"]*"|\d+)')


async def stable(url, method, path, body=None, headers=None):
    """The answer, less its unstable parts and the sidecar's own headers."""
    answer = await exchange(url, method, path, b"" if body is None else json.dumps(body).encode(), headers)
    fields = {name: value for name, value in answer.headers.items() if not OURS.fullmatch(name)}
    if "content-length" in fields and method != "HEAD":
        fields["content-length"] = int(fields["content-length"]) == len(answer.body)
    fields["date"] = "date" in fields
    fields.pop("connection", None)
    return answer.status, fields, UNSTABLE.sub(rb"\1:_", answer.body)


async def test_every_client_gets_the_same_text(start, real):
    real_clients.prepare()
    sidecar, names = await start(upstream=real.url), [name for name in CALLS if name not in NODE]
    direct = await ask_each(names, Question(real.url, TERSE, "Say hi", tokens=3))
    assert all(isinstance(text, str) and text for text in direct.values()), direct
    assert await ask_each(names, Question(sidecar.url, TERSE, "Say hi", tokens=3)) == direct
    await until(lambda: len(sidecar.lines(model=TERSE, outcome="ok", priority="normal")) == len(names))


async def test_the_clients_get_the_same_embeddings_and_descriptions(start, real):
    def results(url):
        native, compatible = ollama_client(Question(url)), openai_client(Question(url))
        return (
            native.embed(EMBEDDER, ["one", "and two"]).embeddings,
            native.embeddings(EMBEDDER, "one").embedding,
            compatible.embeddings.create(model=EMBEDDER, input=["one", "and two"]),
            native.list(),
            native.show(TERSE).template,
            compatible.models.list().data,
            real_clients.ollama_command(url, "run", EMBEDDER, "one"),
        )

    sidecar = await start(upstream=real.url)
    direct = await asyncio.to_thread(results, real.url)
    assert len(direct[1]) == len(json.loads(direct[-1])) == 384
    assert await asyncio.to_thread(results, sidecar.url) == direct


async def test_status_headers_and_bytes_are_unchanged(start, real):
    sidecar = await start(upstream=real.url)
    generating = [
        (200, "POST", path, {"model": TERSE, "stream": stream, **body})
        for path, body in GENERATING.items()
        for stream in (False, True)
    ]
    for status, *request in (
        *generating,
        *((200, "POST", path, {"model": EMBEDDER, **body}) for path, body in EMBEDDING.items()),
        *((404, "POST", path, {"model": "absent", **body}) for path, body in (GENERATING | EMBEDDING).items()),
        *((400, "POST", path, None) for path in GENERATING),
        *((200, "GET", path) for path in ("/", "/api/version", "/api/status", "/api/tags", "/v1/models")),
        (200, "HEAD", "/"),
        (200, "POST", "/api/generate", {"model": TERSE}),
        (400, "POST", "/api/chat", {"model": EMBEDDER, **SAYS}),
        (403, "POST", "/api/chat", {"model": "big:cloud", **SAYS}),
        (404, "POST", "/v1/messages/count_tokens", {"model": TERSE, **SAYS}),
        (404, "GET", "/no/such/path"),
        (405, "GET", "/api/chat"),
    ):
        direct = await stable(real.url, *request)
        assert direct[0] == status, request
        assert await stable(sidecar.url, *request) == direct, request


async def test_hosts_and_origins_are_judged_as_ollama_judges_them(start, real):
    sidecar, statuses = await start(upstream=real.url), set()
    hosts = ["localhost", "LOCALHOST:1", "a.localhost", "gpu.local", "gpu.internal", "10.1.2.3:80", "[::1]:80"]
    hosts += ["gpu.lan", "example.test", "localhost.example.test", "localhost.", "203.0.113.9", "100.64.0.1"]
    origins = ["http://localhost:3000", "https://127.0.0.1", "app://x", "vscode-webview://x", "null"]
    origins += ["http://example.test", "http://localhost.example.test", "http://[::1]:3000", "chrome-extension://x"]
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type"}
    embed = ("POST", "/api/embed", {"model": EMBEDDER, "input": "one"})
    for request in (
        *(("GET", "/api/version", None, {"Host": host}) for host in hosts),
        *((*embed, {"Origin": origin}) for origin in origins),
        *(("OPTIONS", "/api/chat", None, {"Origin": origin, **preflight}) for origin in origins),
        (*embed, {"Host": "gpu.local:11434", "Origin": "http://gpu.local:11434"}),
        (*embed, {"Host": "example.test", "Origin": "http://example.test"}),
        ("OPTIONS", "/api/chat", None, {"Host": "example.test", "Origin": "http://localhost", **preflight}),
    ):
        direct, through = await stable(real.url, *request), await stable(sidecar.url, *request)
        statuses.add(direct[0])
        if direct[0] == 403:  # the sidecar's refusal also says why
            assert (through[0], through[1].get("access-control-allow-origin")) == (403, None), request
            continue
        assert through[0] == direct[0], request
        if direct[1].pop("access-control-allow-headers", None):  # the sidecar allows whichever are asked for
            assert through[1].pop("access-control-allow-headers") == "content-type"
        assert through == direct, request
    assert statuses == {200, 204, 403}


async def test_the_ollama_command_manages_models(start, real, tmp_path):
    """In an Ollama of its own, which has no models until one is uploaded through the sidecar."""
    weights = re.search(r"^FROM (/.*)", ollama_client(Question(real.url)).show(EMBEDDER).modelfile, re.MULTILINE)[1]
    shutil.copy(weights, tmp_path / "weights.gguf")
    (tmp_path / "Modelfile").write_text("FROM ./weights.gguf\nPARAMETER num_thread 1")
    empty = RealOllama(OLLAMA_MODELS=str(tmp_path / "models"))
    empty.start()
    try:
        sidecar = await start(upstream=empty.url)

        async def ollama(*arguments, url=sidecar.url):
            printed = await asyncio.to_thread(real_clients.ollama_command, url, *arguments)
            assert not isinstance(printed, Failed), printed
            return printed

        async def names(listing):
            return sorted(line.split()[0] for line in (await ollama(listing)).splitlines()[1:])

        async def is_unloaded():
            return not await names("ps")

        await ollama("create", "made", "-f", tmp_path / "Modelfile")
        await sidecar.logged(method="POST", route="/api/blobs/*", status=201)
        await ollama("cp", "made", "copied")
        assert await names("list") == ["copied:latest", "made:latest"]
        assert await ollama("show", "copied") == await ollama("show", "copied", url=empty.url)
        await ollama("run", "copied", "one")
        assert await names("ps") == ["copied:latest"]
        await ollama("stop", "copied")
        await until(is_unloaded)
        await ollama("rm", "made")
        assert await names("list") == ["copied:latest"]
    finally:
        empty.kill()
