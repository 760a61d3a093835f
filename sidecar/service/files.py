"""Writing a file so that no reader, and no crash, finds half of it."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile


def replace_file(path: Path, content: bytes) -> None:
    """A file that is there keeps its mode and its owner. A new one is for its owner alone."""
    with NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as new:
        try:
            with suppress(FileNotFoundError):
                old = path.stat()
                if _owner(old) != _owner(os.fstat(new.fileno())):  # the sandbox forbids the call
                    os.fchown(new.fileno(), *_owner(old))
                os.fchmod(new.fileno(), old.st_mode)
            new.write(content)
            new.flush()
            os.fsync(new.fileno())
            Path(new.name).replace(path)
        except BaseException:
            Path(new.name).unlink()
            raise


def _owner(status: os.stat_result) -> tuple[int, int]:
    return status.st_uid, status.st_gid
