"""How the program was started, so that a command that it suggests works as printed."""

import os
import shlex

# `./run` names itself, because a clone puts no `ollama-sidecar` on the path.
PROGRAM = shlex.quote(os.environ.get("SIDECAR_PROGRAM") or "ollama-sidecar")
# For a command on the same service or files: if this one needed sudo, so does that.
PROGRAM_AS_RUN = f"sudo {PROGRAM}" if os.environ.get("SUDO_USER") and os.geteuid() == 0 else PROGRAM
