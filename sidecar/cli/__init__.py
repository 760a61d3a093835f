"""The `ollama-sidecar` command. Each subcommand is a module here, imported only when it runs."""

import argparse
import os
import sys
from importlib import import_module
from pathlib import Path

from sidecar import __version__


class Failure(Exception):
    """Ends the command with a message and no traceback."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="ollama-sidecar", description="A fair queue in front of Ollama.")
    root.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, job: str, config: bool = False) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=job, description=job)
        if config:
            added.add_argument("--config", type=Path, metavar="FILE", help="the configuration file")
        return added

    serve = command("serve", "run the proxy", config=True)
    serve.add_argument("--listen", metavar="ADDR", help="where to listen (default 127.0.0.1:11435)")
    serve.add_argument("--upstream", metavar="URL", help="where Ollama is (default http://127.0.0.1:11434)")
    command("check", "validate the configuration and print the limits in force", config=True)
    command("demo", "show what the sidecar changes, in front of a simulated GPU")
    status = command("status", "show who runs, who waits and why", config=True)
    status.add_argument("--json", action="store_true", help="print everything, as JSON")
    command("top", "the same as status, live", config=True)
    command("cancel", "end one request", config=True).add_argument("id", metavar="ID")
    command("reload", "apply the configuration file now, and fail if it is refused", config=True)
    install = command("install", "put the sidecar in front of Ollama's systemd service")
    install.add_argument("--dry-run", action="store_true", help="print each change and make none")
    uninstall = command("uninstall", "undo install, and keep the configuration and the state")
    uninstall.add_argument("--dry-run", action="store_true", help="print each change and make none")
    command("keygen", "make an API key").add_argument("name", metavar="NAME")
    usage = command("usage", "report use for each day, caller and model")
    usage.add_argument("--since", metavar="DAY", help="the first day, as 2027-01-31 (default: 30 days ago)")
    formats = usage.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--csv", action="store_true", help="print CSV")
    return root


def main() -> int:
    arguments = parser().parse_args()
    try:
        import_module(f"sidecar.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except Failure as failure:
        print(f"ollama-sidecar: {failure}", file=sys.stderr)
        return failure.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `usage | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
