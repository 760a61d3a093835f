"""A real Ollama on a free loopback port, with small public models that are made once and then cached."""

import fcntl
import json
import os
import signal
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import ollama

from tests.support import needs

HOME = needs.CACHE / "ollama"
MODEL, OTHER_MODEL, EMBEDDER = "smol:latest", "smol-q8:latest", "minilm:latest"
# The same few tokens on every route, whatever the temperature.
TERSE, TERSE_TOKENS = "terse:latest", 6
_FILES = ["*.json", "1_Pooling/config.json", "model.safetensors", "merges.txt"]
_SMOL = {
    "repository": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "template": "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n",
    "parameters": {"stop": ["<|im_end|>"], "temperature": 0},
}
# With one thread, a model keeps its pace on a busy machine.
_RECIPES = {
    MODEL: _SMOL,
    OTHER_MODEL: _SMOL | {"quantize": "q8_0"},
    EMBEDDER: {"repository": "sentence-transformers/all-MiniLM-L6-v2", "parameters": {"num_thread": 1}},
    TERSE: {"from_": OTHER_MODEL, "parameters": {"num_predict": TERSE_TOKENS, "top_k": 1, "num_thread": 1}},
}


@contextmanager
def one_at_a_time():
    """For making models, which all the test processes share."""
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class RealOllama:
    def __init__(self, **env):
        self.program = needs.program("ollama")
        self.port = needs.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
        own = {"HOME": str(HOME), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1", "OLLAMA_NOPRUNE": "1"}
        self.env = inherited | own | env

    def __enter__(self):
        with one_at_a_time():
            self.start()
            try:
                self._make_models()
            except BaseException:
                self.kill()
                raise
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self, log=subprocess.DEVNULL):
        self.process = subprocess.Popen(
            [self.program, "serve"], env=self.env, stdout=log, stderr=log, start_new_session=True
        )
        for _ in range(600):
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/api/version", timeout=30):
                return
            time.sleep(0.05)
        raise RuntimeError("Ollama did not start")

    def kill(self):
        """As kill -9 would, and its runners with it."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def has_llama_server(self):
        with urllib.request.urlopen(f"{self.url}/api/version", timeout=30) as answer:
            return tuple(map(int, json.load(answer)["version"].split(".")[:2])) >= (0, 30)

    def weights_file(self, model):
        modelfile = ollama.Client(self.url).show(model).modelfile
        return next(line.removeprefix("FROM ") for line in modelfile.splitlines() if line.startswith("FROM "))

    def _make_models(self):
        client = ollama.Client(self.url)
        installed = {model.model for model in client.list().models}
        for name in (name for name in _RECIPES if name not in installed):
            recipe = dict(_RECIPES[name])
            if "repository" in recipe:
                folder = _download(recipe.pop("repository"))
                paths = [path for pattern in _FILES for path in folder.glob(pattern)]
                recipe["files"] = {str(path.relative_to(folder)): client.create_blob(path) for path in paths}
            client.create(name, **recipe)
            time.sleep(1)  # Ollama lists the models of one second in random order


def _download(repository):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=_FILES))
    except OSError as error:
        needs.missing(f"{repository} from huggingface.co ({type(error).__name__})")
