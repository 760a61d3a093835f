"""Finds the sidecar on this machine, and talks to it with the admin token."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlencode

from sidecar.cli import Failure
from sidecar.cli.installer import paths
from sidecar.cli.invocation import PROGRAM
from sidecar.protocol.text import Json, escaped
from sidecar.service import state_folder
from sidecar.service.admin import urls

if TYPE_CHECKING:
    from sidecar.config.settings import Settings

TIMEOUT = 5.0


class NoToken(Failure):
    """No admin token is to be had, unlike one that is wrong or whose service is down."""


class Service(NamedTuple):
    address: str
    token: str  # a visitor's is a key, or empty
    base: str = ""  # a reverse proxy's sub-path
    is_tls: bool = False

    def ask(self, method: str, path: str) -> tuple[int, bytes]:
        # Unlike urllib, http.client uses no proxy and follows no redirect, so the token goes nowhere else.
        kind = HTTPSConnection if self.is_tls else HTTPConnection
        headers = {"Authorization": f"Bearer {self.token}".encode()} if self.token else {}
        try:
            with closing(kind(self.address, timeout=TIMEOUT)) as connection:
                connection.request(method, self.base + path, headers=headers)
                response = connection.getresponse()
                return response.status, response.read()
        except OSError as error:
            raise Failure(f"no sidecar answers at {self.address} ({error.strerror or error}); is it running?") from None
        except (HTTPException, ValueError):  # their messages can quote the token
            raise Failure(f"no sidecar answers at {self.address}") from None

    def act(self, method: str, path: str, query: dict[str, str] | None = None) -> Json:
        """Its answer, or a Failure with its reason."""
        code, body = self.ask(method, f"{path}?{urlencode(query or {}, errors='replace')}")
        with suppress(ValueError, LookupError):
            answer: Json = json.loads(body)
            if code == 200:
                return answer
            raise Failure(escaped(answer["error"]), 2)
        raise Failure(f"the sidecar at {self.address} answered {code}; it may be an older release")

    def status(self, limit: int | None, is_folded: bool = False) -> Json:
        query = "" if limit is None else f"?limit={limit}{'&fold' * is_folded}"
        code, body = self.ask("GET", urls.STATUS + query)
        if code == 401:
            raise Failure(
                f"the sidecar at {self.address} refused the admin token; "
                "if it has admin.tokenEnv, set that variable and name its file with --config"
            )
        with suppress(ValueError):
            if code == 200 and isinstance(status := json.loads(body), dict) and "waiting" in status:
                return status
        raise Failure(f"what answers at {self.address} is not a sidecar")

    def view(self) -> Json:
        code, body = self.ask("GET", urls.VIEW)
        with suppress(ValueError, LookupError, TypeError):
            answer: Json = json.loads(body)
            if code == 200 and "you" in answer:
                return answer
            raise Failure(f"the sidecar at {self.address} says: {escaped(str(answer['error']))}")
        raise Failure(f"what answers at {self.address} is not a sidecar, or is an older release")


def folders() -> list[Path]:
    """Where state may be: the folder that was named, or else the user's own and then the systemd service's."""
    return (
        [state_folder.folder()]
        if os.environ.get("STATE_DIRECTORY")
        else [state_folder.folder(), state_folder.SYSTEM_FOLDER]
    )


def is_served(folder: Path) -> bool:
    """Whether a sidecar answers at the address that is noted in the folder."""
    with suppress(Failure, PermissionError):
        address = _read(folder / state_folder.ADDRESS)
        return bool(address) and Service(address, "").ask("GET", urls.HEALTH)[0] == 200
    return False


def not_readable(folder: Path) -> Failure:
    return Failure(f"{folder} is not readable by you; run it with sudo")


def connect(config: Path | None, limit: int | None, is_folded: bool = False) -> tuple[Service, Json]:
    """The first sidecar that answers, and its status. An address outlives its service, so each is tried."""
    settings = load_settings(config) if config else None
    problems: list[str] = []
    is_unreadable = False
    for folder in folders()[-1:] if config == paths.CONFIG else folders():
        try:
            for service in _candidates(folder, settings):
                try:
                    return service, service.status(limit, is_folded)
                except Failure as failure:
                    problems.append(str(failure))
        except PermissionError:
            is_unreadable = True
            problems.append(str(not_readable(folder)))
        except Failure as failure:
            problems.append(str(failure))
    looked_in = " or ".join(map(str, folders()))
    nothing = f"found no sidecar's address and token in {looked_in}; start one with `{PROGRAM} serve`"
    kind = NoToken if is_unreadable or not problems else Failure
    raise kind("\n  and ".join(dict.fromkeys(problems)) or nothing)


def _candidates(folder: Path, settings: "Settings | None") -> Iterator[Service]:
    if settings:
        listen = settings.server.listen
        # A file that sets no address leaves it to --listen or systemd, and the service has noted it.
        noted = _read(folder / state_folder.ADDRESS) if listen == type(settings.server)().listen else ""
        variable = settings.admin.token_env
        if token := _from_environment(variable) if variable else _read(folder / state_folder.TOKEN):
            yield Service(noted or str(listen.reachable), token)
    elif (address := _read(folder / state_folder.ADDRESS)) and (token := _read(folder / state_folder.TOKEN)):
        yield Service(address, token)
        # Only now: the file is slow to load, and `status` must work while it is broken.
        if folder == state_folder.SYSTEM_FOLDER and paths.CONFIG.exists():
            variable = load_settings(paths.CONFIG).admin.token_env
            yield from [Service(address, _from_environment(variable))] if variable else []


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return ""


def _from_environment(variable: str) -> str:
    from sidecar.config.load import ConfigError, secret  # slow to import, and seldom needed

    try:
        return secret("admin.tokenEnv", variable)
    except ConfigError as error:
        raise Failure(f"{error}; set it to the admin token") from None


def load_settings(config: Path | None) -> "Settings":
    from sidecar.config.load import ConfigError, load  # slow to import, and seldom needed

    try:
        return load(config)
    except ConfigError as error:
        raise Failure(str(error), 2) from None
