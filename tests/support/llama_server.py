"""A real llama-server, which is the runner of Ollama from 0.30, on a free loopback port."""

import os
import re
import signal
import subprocess
import time
import urllib.request
from contextlib import suppress

from tests.support import needs

# SmolLM2-135M has 30 layers of 3 heads of 64 values, for keys and for values, at 2 bytes each.
TOKENS_IN_A_MIB = (1 << 20) / (30 * 3 * 64 * 2 * 2)


class LlamaServer:
    def __init__(self, weights_file, *arguments, cache_mib=8192, slots=1):
        """Without a file of weights it is a router."""
        self.port = needs.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        options = {"--port": self.port, "--parallel": slots, "--cache-ram": cache_mib}
        options |= {"--host": "127.0.0.1", "--ctx-size": 4096 * slots, "--threads": 1}
        options |= {"--model": weights_file} if weights_file else {}
        words = [str(word) for option in (*options.items(), arguments) for word in option]
        self._command = [needs.program("llama-server"), "--offline", "--no-webui", "--metrics", *words]

    def __enter__(self):
        self._process = subprocess.Popen(
            self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
        )
        for _ in range(1200):
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=30):
                return self
            time.sleep(0.05)
        self.__exit__()
        raise RuntimeError("llama-server did not start")

    def tokens_read(self):
        """Of all prompts so far, without those that were cached."""
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=30) as answer:
            return int(re.search(rb"\nllamacpp:prompt_tokens_total (\d+)", answer.read())[1])

    def __exit__(self, *error):
        os.killpg(self._process.pid, signal.SIGKILL)  # with a router's children
        self._process.wait()
