"""Keeps this machine and its user out of text that goes into a run."""

import os
import re
import socket
from pathlib import Path
from typing import Any

PATH = re.compile(r"(?<![\w./:<-])/(?:[^\s/'\"<>:,()]+/)+(?=[^\s/'\"<>:,()]*)")
SECRET = re.compile("TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL")


def without_folders(value: Any) -> Any:
    """A parameter that is an absolute path becomes its last part."""
    return Path(value).name if isinstance(value, str) and value.strip().startswith(("/", "~")) else value


def scrub(text: str) -> str:
    """Cuts an absolute path to its last part, and hides the names of the host and the user, and secrets."""
    home = Path.home()
    for name, value in os.environ.items():
        if SECRET.search(name.upper()) and len(value) >= 8:
            text = text.replace(value, "<hidden>")
    text = PATH.sub("", text.replace(f"{home}/", "/home/"))
    for name in filter(None, (socket.gethostname(), home.name)):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<hidden>", text)
    return text
