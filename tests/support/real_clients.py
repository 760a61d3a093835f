"""The real clients behind one interface: each is asked a question, and gives the answer's text or its own error."""

import asyncio
import fcntl
import functools
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import anthropic
import ollama
import openai

from sidecar.simulation.ollama import CHAT_MODEL, DEFAULT_TOKENS
from tests.support import needs

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\u2800-\u28ff] ?")  # and the spinner


class Question(NamedTuple):
    url: str
    model: str = CHAT_MODEL
    prompt: str = "hello"
    tokens: int = DEFAULT_TOKENS  # the ollama command cannot send this
    key: str | None = None
    timeout: float | None = None  # in place of the client's own; the ollama command has none
    retries: int = 0  # of the OpenAI and Anthropic SDKs

    @property
    def messages(self):
        return [{"role": "user", "content": self.prompt}]


class Failed(NamedTuple):
    """What a client raised or printed in place of an answer."""

    message: str


def not_failed_with(words, results):
    """The results that are anything but an error with these words in it."""
    return {
        name: result
        for name, result in results.items()
        if not (isinstance(result, Failed) and words.lower() in result.message.lower())
    }


def ollama_client(q):
    return ollama.Client(q.url, timeout=q.timeout, headers={"Authorization": f"Bearer {q.key}"} if q.key else None)


def _sdk_options(q):
    return {"api_key": q.key or "ollama", "max_retries": q.retries} | ({"timeout": q.timeout} if q.timeout else {})


def openai_client(q):
    return openai.OpenAI(base_url=f"{q.url}/v1", **_sdk_options(q))


def _ollama_chat(q, stream):
    answer = ollama_client(q).chat(q.model, q.messages, stream=stream, options={"num_predict": q.tokens})
    return "".join(part.message.content for part in (answer if stream else [answer]))


def _ollama_generate(q, stream):
    answer = ollama_client(q).generate(q.model, q.prompt, stream=stream, options={"num_predict": q.tokens})
    return "".join(part.response for part in (answer if stream else [answer]))


def _openai_chat(q, stream):
    with openai_client(q) as client:
        answer = client.chat.completions.create(model=q.model, messages=q.messages, max_tokens=q.tokens, stream=stream)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content


def _openai_completions(q, stream):
    with openai_client(q) as client:
        answer = client.completions.create(
            model=q.model, prompt=q.prompt, max_tokens=q.tokens, temperature=0, stream=stream
        )
        return "".join(part.choices[0].text for part in (answer if stream else [answer]))


def _openai_responses(q, stream):
    with openai_client(q) as client:
        answer = client.responses.create(model=q.model, input=q.prompt, max_output_tokens=q.tokens, stream=stream)
        if stream:
            return "".join(event.delta for event in answer if event.type == "response.output_text.delta")
        return answer.output_text


def _openai_responses_helper(q):
    fields = {"model": q.model, "input": q.prompt, "max_output_tokens": q.tokens}
    with openai_client(q) as client, client.responses.stream(**fields) as stream:
        return stream.get_final_response().output_text


def _anthropic(q, stream):
    fields = {"model": q.model, "messages": q.messages, "max_tokens": q.tokens}
    with anthropic.Anthropic(base_url=q.url, **_sdk_options(q)) as client:
        if not stream:
            return client.messages.create(**fields).content[0].text
        with client.messages.stream(**fields) as events:
            return events.get_final_text()


def _output(command, **env):
    done = subprocess.run(command, env=os.environ | env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return Failed(_TERMINAL_CODES.sub("", done.stderr).strip()) if done.returncode else done.stdout


def ollama_command(url, *arguments):
    return _output([needs.program("ollama"), *arguments], OLLAMA_HOST=url)


def _ollama_run(q):
    printed = ollama_command(f"{q.url}/k/{q.key}" if q.key else q.url, "run", "--nowordwrap", q.model, q.prompt)
    return printed if isinstance(printed, Failed) else printed.removesuffix("\n\n")


@functools.cache
def _node_script():
    """Installs the npm packages into the cache, and puts the script beside them."""
    source, folder = needs.ROOT / "tests/real/node", needs.CACHE / "node"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "installed").open("a+") as installed:
        fcntl.flock(installed, fcntl.LOCK_EX)
        installed.seek(0)
        if installed.read() != (wanted := (source / "package.json").read_text()):
            shutil.copy(source / "package.json", folder)
            install = [needs.program("npm"), "install", "--ignore-scripts", "--no-audit", "--no-fund"]
            if subprocess.run(install, cwd=folder, capture_output=True).returncode:
                needs.missing("the npm packages in tests/real/node/package.json")
            installed.truncate(0)
            installed.write(wanted)
        return shutil.copy(source / "ask.mjs", folder / "ask.new").replace(folder / "ask.mjs")  # it may be running


def _node(name, q):
    return _output([needs.program("node"), _node_script(), name, json.dumps(q._asdict())])


_PYTHON = {
    "ollama-python chat": _ollama_chat,
    "ollama-python generate": _ollama_generate,
    "openai-python chat": _openai_chat,
    "openai-python completions": _openai_completions,
    "openai-python responses": _openai_responses,
    "anthropic": _anthropic,
}
COMMAND = "ollama run stream"
NODE = (
    "ollama-js chat",
    "ollama-js chat stream",
    "ollama-js generate stream",
    "openai-node chat",
    "openai-node chat stream",
    "openai-node responses helper stream",
)
CALLS = {
    **{name: functools.partial(call, stream=False) for name, call in _PYTHON.items()},
    **{f"{name} stream": functools.partial(call, stream=True) for name, call in _PYTHON.items()},
    "openai-python responses helper stream": _openai_responses_helper,
    COMMAND: _ollama_run,
    **{name: functools.partial(_node, name) for name in NODE},
}
STREAMED = [name for name in CALLS if name.endswith(" stream")]


def prepare():
    """Skips, or fails in CI, before anything starts to wait for a client that is not there."""
    needs.program("ollama")
    needs.program("node")
    _node_script()


async def ask_each(names, question):
    """All at once, each in a thread of its own: {name: the text, or Failed}."""

    def ask(name):
        try:
            return CALLS[name](question)
        except Exception as error:
            return Failed(f"{type(error).__name__}: {error}")

    pool = ThreadPoolExecutor(len(names))
    answers = [asyncio.wrap_future(pool.submit(ask, name)) for name in names]
    pool.shutdown(wait=False)
    return dict(zip(names, await asyncio.gather(*answers), strict=True))
