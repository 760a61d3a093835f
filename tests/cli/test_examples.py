"""What `--help` and the messages suggest works as printed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from argparse import _SubParsersAction

import pytest

from sidecar.cli import parser
from tests.support.needs import ROOT


def with_commands(root):
    yield root
    for action in root._actions:
        if isinstance(action, _SubParsersAction):
            for command in action.choices.values():
                yield from with_commands(command)


@pytest.mark.parametrize("command", list(with_commands(parser())), ids=lambda command: command.prog)
def test_each_help_has_examples_that_parse(command):
    examples = re.findall(r"^  (?:sudo )?(\S.*)", command.format_help().partition("\nexamples:\n")[2], re.MULTILINE)
    assert examples
    for example in examples:
        assert example.startswith(command.prog)
        parser().parse_args([word for word in shlex.split(example)[1:] if word != "--help"])


@pytest.fixture
def clone(tmp_path):
    """`./run` with a venv that counts as set up, so that nothing is installed."""
    shutil.copy(ROOT / "run", tmp_path)
    program = tmp_path / ".venv/bin/ollama-sidecar"
    program.parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -m sidecar "$@"\n')
    program.chmod(0o755)
    for name in ("setup.cfg", ".venv/run.stamp"):
        (tmp_path / name).touch()

    def run(line):
        environment = {"PATH": os.defpath, "STATE_DIRECTORY": str(tmp_path / "state")}
        return subprocess.run(shlex.split(line), cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_in_a_clone_an_example_runs_as_printed(clone):
    example = clone("./run keygen --help").stdout.partition("examples:\n")[2].splitlines()[0].strip()
    assert example == "./run keygen alice"
    assert "`./run keys add NAME`" in clone(example).stdout


def test_run_alone_lists_the_commands(clone):
    assert "./run demo" in clone("./run").stdout
