"""A command in a real terminal: a tmux server of its own, whose screen can be read."""

import os
import shlex
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.needs import ROOT, program
from tests.support.process import COMMAND, until


class Terminal:
    def __init__(self, *arguments, env, columns=80, rows=24):
        self._program = program("tmux")
        self._folder = TemporaryDirectory()  # pytest's own paths can be too long for a socket
        self._env = os.environ | {"LC_ALL": "C.UTF-8"} | env
        line = f'trap : INT; {shlex.join((*COMMAND, *arguments))}; echo "exit $?"; stty -a; sleep 60'
        self._tmux("new-session", "-d", "-x", str(columns), "-y", str(rows), "-c", ROOT, "sh", "-c", line)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._tmux("kill-server")
        self._folder.cleanup()

    def _tmux(self, *arguments):
        command = (self._program, "-u", "-f", os.devnull, "-S", Path(self._folder.name, "tmux"), *arguments)
        return subprocess.run(command, env=self._env, check=True, capture_output=True, encoding="utf-8").stdout

    def screen(self):
        return self._tmux("capture-pane", "-p")

    def title(self):
        return self._tmux("display-message", "-p", "#{pane_title}")

    def press(self, key):
        self._tmux("send-keys", key)

    def resize(self, columns, rows):
        self._tmux("resize-window", "-x", str(columns), "-y", str(rows))

    async def shows(self, *texts):
        """The screen, once all of them are on it."""

        def is_there():
            screen = self.screen()
            return all(text in screen for text in texts) and screen

        try:
            return await until(is_there)
        except AssertionError:
            raise AssertionError(f"{texts} did not appear on\n{self.screen()}") from None
