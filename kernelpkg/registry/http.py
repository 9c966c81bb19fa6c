"""A registry on a static web server. It is read-only: publish to the folder or bucket behind it."""

from typing import NoReturn
from urllib.parse import quote, unquote

from requests.auth import AuthBase, HTTPBasicAuth

from kernelpkg.errors import InputError, RegistryError
from kernelpkg.registry.client import Bearer, Client, token_for
from kernelpkg.registry.store import Chunks, redact, split_url
from kernelpkg.settings import Settings


class HttpStore:
    remote = True

    def __init__(self, url: str, settings: Settings) -> None:
        if not (parts := split_url(url)):
            raise InputError(
                "an HTTP registry's URL is malformed",
                "check its host, and percent-encode any password",
            )
        self.url = redact(url)
        self._query = parts.query and f"?{parts.query}"
        self._auth: AuthBase | None = None  # with none, requests reads ~/.netrc
        user = unquote(parts.username or "")
        if parts.password is not None:
            self._auth = HTTPBasicAuth(_as_typed(user), _as_typed(unquote(parts.password)))
        elif token := user or token_for(url, settings):
            self._auth = Bearer(token)
        host = parts.netloc.rpartition("@")[2]
        self._client = Client(settings, f"set KERNELPKG_TOKENS={host}=TOKEN")

    def read(self, path: str, start: int = 0) -> Chunks:
        return self._client.read(f"{self.url}/{quote(path)}{self._query}", path, start, self._auth)

    def _refuse(self, *_arguments: object, **_options: object) -> NoReturn:
        hint = "publish to the folder or bucket that it serves"
        raise RegistryError("an HTTP registry is read-only", hint)

    check_writable = put = revision = swap = _refuse


def _as_typed(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
