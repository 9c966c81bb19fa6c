"""Find the login that `docker login` has stored for a registry."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from kernelpkg.errors import RegistryError

DOCKER_HUB = "registry-1.docker.io"
IDENTITY_TOKEN = "<token>"  # Docker's name for the user, where the secret is a refresh token

_DOCKER_HUB_KEY = "https://index.docker.io/v1/"


class Login(NamedTuple):
    user: str
    secret: str


def find_login(host: str, timeout: float) -> Login | None:
    """Return the login for `host` from its credential helper, or else from Docker's config."""
    path = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")
    key = _DOCKER_HUB_KEY if host == DOCKER_HUB else host
    try:
        config = json.loads(path.read_bytes().strip() or b"{}")
        helper = (config.get("credHelpers") or {}).get(key, config.get("credsStore"))
        if helper and (login := _ask_helper(f"docker-credential-{helper}", key, timeout)):
            return login
        entries = {_host_of(name): entry for name, entry in (config.get("auths") or {}).items()}
        return _login_in(entries.get(_host_of(key)) or {})
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, AttributeError, TypeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is malformed"
        raise RegistryError(f"cannot read {path}: {reason}", "run `docker login` again") from None


def _host_of(key: str) -> str:
    return re.sub("^https?://", "", key).partition("/")[0].lower()


def _login_in(entry: dict[str, str]) -> Login | None:
    if token := entry.get("identitytoken"):
        return Login(IDENTITY_TOKEN, token)
    if pair := entry.get("auth"):
        return Login(*base64.b64decode(pair).decode().split(":", 1))
    return Login(entry["username"], entry.get("password", "")) if entry.get("username") else None


def _ask_helper(program: str, key: str, timeout: float) -> Login | None:
    """Run a credential helper. Its output is never shown, since it may hold the secret."""
    try:
        answer = subprocess.run(
            [program, "get"], input=key.encode(), capture_output=True, timeout=timeout, check=False
        )
        if not answer.returncode:
            document = json.loads(answer.stdout)
            login = Login(str(document["Username"]), str(document["Secret"]))
            return login if login.secret else None  # docker-credential-pass answers for any host
        if b"credentials not found" in answer.stdout + answer.stderr:
            return None
        reason = f"failed with status {answer.returncode}"
    except OSError as error:
        reason = f"cannot be run: {error.strerror}"
    except subprocess.TimeoutExpired:
        reason = "gave no answer in time (KERNELPKG_TIMEOUT)"
    except (ValueError, KeyError, TypeError):
        reason = "gave a malformed answer"
    raise RegistryError(f"{program} {reason}", f"`echo {key} | {program} get` shows why")
