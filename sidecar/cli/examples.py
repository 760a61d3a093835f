"""The examples at the end of each `--help`."""

from argparse import ArgumentParser

from sidecar.cli.invocation import PROGRAM

# For each command: what to type, with {} for the program, and what that does.
_EXAMPLES = {
    "": {
        "{} demo": "see what it does, with no GPU",
        "{} serve": "listen on 127.0.0.1:11435, in front of Ollama",
        "{} top": "watch the queue",
        "{} usage --help": "each command has examples of its own",
    },
    "serve": {
        "{} serve": "in front of Ollama on this machine",
        "{} serve --listen 0.0.0.0:11435 --config team.yaml": "for other machines too",
        "{} serve --upstream http://127.0.0.1:8080/v1": "in front of llama-server",
    },
    "check": {
        "{} check": "the systemd service's file, or else the defaults",
        "{} check --config team.yaml": "a file of your own",
    },
    "demo": {"{} demo": "needs no Ollama and no GPU", "{} demo --page": "the same, to explore in a browser"},
    "status": {
        "{} status": "a sidecar that you started",
        "sudo {} status": "the systemd service",
        "{} status --json": "every waiting request, bucket and quota",
    },
    "top": {"{} top": "a sidecar that you started", "sudo {} top": "the systemd service"},
    "cancel": {
        "{} cancel 72128213afe5": "one request",
        "{} cancel --caller nightly": "all the requests that nightly has here now",
    },
    "pause": {
        "{} pause nightly --for 1h": "hold one caller for an hour",
        "{} pause --all --wait": "before you upgrade Ollama",
    },
    "resume": {"{} resume nightly": "one caller", "{} resume --all": "everybody"},
    "keys": {
        "{} keys add alice": "the first key locks out everybody who has none",
        "{} keys list": "who has a key",
        "{} keys revoke alice": "every key of that name",
    },
    "keys add": {
        "{} keys add admin --manage-models": "may pull and delete models",
        "{} keys add nightly --priority background": "for a batch script",
        "{} keys add webui --forwards-users": "for Open WebUI",
    },
    "keys list": {"{} keys list": "the running sidecar's", "{} keys list --config team.yaml": "those in a file"},
    "keys revoke": {
        "{} keys revoke alice": "every key of that name",
        "{} keys revoke alice --keep-newest": "once she uses her new key",
    },
    "reload": {"{} reload": "a sidecar that you started", "sudo {} reload": "the systemd service"},
    "install": {"{} install --dry-run": "see the changes first", "sudo {} install": "Ollama restarts once"},
    "uninstall": {
        "{} uninstall --dry-run": "see the changes first",
        "sudo {} uninstall": "Ollama restarts on its old address",
    },
    "keygen": {"{} keygen alice": "changes no file"},
    "usage": {
        "{} usage --by caller --since 7d": "who used the GPU this week",
        "{} usage --by hour": "at what hours it is busy",
        "{} usage --csv": "for a spreadsheet",
    },
    "why": {
        "{} why efd3c2e785ad": "what one request waited for",
        "{} why --at yesterday 15:00": "what the GPU was doing then",
    },
    "replay": {"{} replay --config new.yaml --since 7d": "what that file would have changed this week"},
}


class ParserWithExamples(ArgumentParser):
    """argparse makes the parsers of the commands from the same class."""

    def format_help(self) -> str:
        examples = _EXAMPLES.get(self.prog.partition(" ")[2], {})
        lines = "".join(f"  {typed.format(PROGRAM)}\n      {effect}\n" for typed, effect in examples.items())
        return super().format_help() + (f"\nexamples:\n{lines}" if lines else "")
