"""The `ollama-sidecar` command. Each subcommand is a module here, imported only when it runs."""

import argparse
import os
import sys
from importlib import import_module
from pathlib import Path

from sidecar import __version__
from sidecar.cli.examples import ParserWithExamples

_CALLER = "a name as `status` shows it, or a pattern such as 'night*'"
_SINCE = "the first day, such as 7d, yesterday, today or 2027-01-31"


class Failure(Exception):
    """Ends the command with a message and no traceback."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def parser() -> argparse.ArgumentParser:
    root = ParserWithExamples(prog="ollama-sidecar", description="A fair queue in front of Ollama.")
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
    demo = command("demo", "show what the sidecar changes, in front of a simulated GPU")
    demo.add_argument("--page", action="store_true", help="keep a simulated team at work, to explore the page")
    status = command("status", "show who runs, who waits and why", config=True)
    status.add_argument("--json", action="store_true", help="print everything, as JSON")
    command("top", "the same as status, live", config=True)
    cancel = command("cancel", "end one request, or all of a caller's", config=True)
    what = cancel.add_mutually_exclusive_group(required=True)
    what.add_argument("id", metavar="ID", nargs="?", help="as `status` shows it")
    what.add_argument("--caller", metavar="CALLER", help=_CALLER)
    pause = command("pause", "hold a caller's requests, or everybody's", config=True)
    _add_callers(pause, "everybody, as for an upgrade of Ollama")
    pause.add_argument("--for", dest="length", metavar="TIME", help="resume by itself after this long, such as 1h")
    pause.add_argument("--wait", action="store_true", help="return only when none of their requests runs")
    _add_callers(command("resume", "end a pause", config=True), "end every pause")
    _add_keys(command("keys", "add, list and revoke API keys"))
    command("reload", "apply the configuration file now, and fail if it is refused", config=True)
    install = command("install", "put the sidecar in front of Ollama's systemd service")
    install.add_argument("--dry-run", action="store_true", help="print each change and make none")
    uninstall = command("uninstall", "undo install, and keep the configuration and the state")
    uninstall.add_argument("--dry-run", action="store_true", help="print each change and make none")
    command("keygen", "make an API key, and print its entry for a file that you edit yourself").add_argument(
        "name", metavar="NAME"
    )
    usage = command("usage", "report use for each day, caller and model")
    by = "print totals, with the median and p95 wait; `hour` is the hour of the day"
    usage.add_argument("--by", choices=("caller", "model", "day", "hour"), help=by)
    usage.add_argument("--since", metavar="DAY", help=f"{_SINCE} (default: 30d)")
    formats = usage.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--csv", action="store_true", help="print CSV")
    why = command("why", "tell what a request waited for, or what the GPU was doing at some time")
    about = why.add_mutually_exclusive_group(required=True)
    about.add_argument("id", metavar="ID", nargs="?", help="as in the log, and in the header X-Request-Id")
    about.add_argument("--at", metavar="TIME", nargs="+", help="such as 15:00, yesterday 15:00 or 2027-01-31 15:00")
    replay = command("replay", "simulate the recorded traffic under another configuration")
    replay.add_argument("--config", type=Path, metavar="FILE", help="the one to compare with that in force")
    replay.add_argument("--since", metavar="DAY", help=f"{_SINCE} (default: 7d)")
    replay.add_argument("--json", action="store_true", help="print JSON")
    return root


def _add_callers(command: argparse.ArgumentParser, meaning_of_all: str) -> None:
    who = command.add_mutually_exclusive_group(required=True)
    who.add_argument("caller", metavar="CALLER", nargs="?", help=_CALLER)
    who.add_argument("--all", dest="is_for_all", action="store_true", help=meaning_of_all)


def _add_keys(keys: argparse.ArgumentParser) -> None:
    file = "the configuration file (default: that of the running sidecar)"
    keys.add_argument("--config", type=Path, metavar="FILE", help=file)
    actions = keys.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, job: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=job, description=job)
        added.add_argument("--config", type=Path, metavar="FILE", help=file, default=argparse.SUPPRESS)
        return added

    add = action("add", "make a key, and put it in force")
    add.add_argument("name", metavar="NAME")
    add.add_argument("--priority", metavar="PRIORITY", help="interactive, normal or background")
    add.add_argument("--weight", metavar="NUMBER", help="its share of a busy GPU; others have 1")
    add.add_argument("--group", metavar="NAME", help="a rule in rateLimiting.groups")
    add.add_argument(
        "--models", metavar="LIST", action="append", help="the only ones that it may use: 'qwen3:*,gemma3'"
    )
    add.add_argument("--forwards-users", action="store_true", help="believe the users that it names, as for Open WebUI")
    add.add_argument("--manage-models", action="store_true", help="let it pull, create, delete and unload models")
    action("list", "show the keys' names and settings")
    revoke = action("revoke", "refuse the keys of this name from now on")
    revoke.add_argument("name", metavar="NAME")
    revoke.add_argument("--keep-newest", action="store_true", help="keep the one that was added last")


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
