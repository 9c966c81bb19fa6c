"""A registry on a static web server. It is read-only: publish to the folder or bucket behind it."""

import re
from contextlib import suppress
from typing import NoReturn
from urllib.parse import quote, unquote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase, HTTPBasicAuth

from kernelpkg.errors import InputError, RegistryError
from kernelpkg.registry import store
from kernelpkg.registry.store import Chunks, NoRegistryError, NotFoundError, TransientError
from kernelpkg.settings import Settings
from kernelpkg.threads import within

_UNREACHABLE = "check the registry's URL, the network and any proxy"


class Bearer(AuthBase):
    def __init__(self, token: str) -> None:
        if not re.fullmatch(r"[!-~]+", token):
            raise InputError("a token holds a space or a special character", "check the token")
        self._token = token

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request


class HttpStore:
    remote = True

    def __init__(self, url: str, settings: Settings) -> None:
        self.url = store.redact(url)
        try:
            parts = urlsplit(url)
            host = parts.netloc.rpartition("@")[2]
            stray = (parts.path or parts.query) + parts.fragment  # the rest of a password, perhaps
            if not parts.hostname or parts.port == 0 or "@" in stray:
                raise ValueError
        except ValueError:
            raise InputError(
                "an HTTP registry's URL is malformed",
                "check its host, and percent-encode any password",
            ) from None
        self._query = parts.query and f"?{parts.query}"
        token = dict(item.partition("=")[::2] for item in settings.tokens).get(host)
        auth: AuthBase | None = None
        if parts.password is not None:
            auth = HTTPBasicAuth(
                unquote(parts.username or "").encode(), unquote(parts.password).encode()
            )
        elif token := unquote(parts.username or "") or token:
            auth = Bearer(token)
        self._client = Client(auth, settings, f"set KERNELPKG_TOKENS={host}=TOKEN")

    def read(self, path: str, start: int = 0) -> Chunks:
        return self._client.read(f"{self.url}/{quote(path)}{self._query}", path, start)

    def _refuse(self, *_arguments: object, **_options: object) -> NoReturn:
        hint = "publish to the folder or bucket that it serves"
        raise RegistryError("an HTTP registry is read-only", hint)

    put = revision = swap = _refuse


class Client:
    """Makes GET requests. requests drops the credential on a redirect to another host."""

    def __init__(self, auth: AuthBase | None, settings: Settings, login_hint: str) -> None:
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=32))
        self._session.auth = auth
        self._verify = str(settings.ca_bundle) if settings.ca_bundle else None
        self._timeout = settings.timeout
        self._login_hint = login_hint

    def read(self, url: str, path: str, start: int) -> Chunks:
        headers = {"Accept-Encoding": "identity"}
        if not path.startswith("blobs/"):
            headers["Cache-Control"] = "no-cache"
        if start:
            headers["Range"] = f"bytes={start}-"

        def get() -> requests.Response:
            return self._session.get(
                url, headers=headers, stream=True, timeout=self._timeout, verify=self._verify
            )

        try:
            with within(self._timeout, get) as response:  # DNS and slow headers can hang
                self._check(response, path)
                skip = 0 if response.status_code == 206 else start  # not every server has ranges
                while chunk := response.raw.read1(store.CHUNK, decode_content=True):
                    yield chunk[skip:]
                    skip = max(0, skip - len(chunk))
        except requests.exceptions.SSLError as error:
            raise RegistryError(
                f"TLS failed: {_cause(error)}", "for a private CA, set KERNELPKG_CA_BUNDLE"
            ) from None
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            raise TransientError(f"cannot get {path}: {_cause(error)}", _UNREACHABLE) from None

    def _check(self, response: requests.Response, path: str) -> None:
        status = response.status_code
        if status in (200, 206):
            return
        message = f"HTTP {status} for {path}"
        retry_after = response.headers.get("Retry-After")
        if (code := response.headers.get("X-Error-Code")) in ("RepoNotFound", "RevisionNotFound"):
            raise NoRegistryError(f"{message}: {code}", f"check the name, or {self._login_hint}")
        if status in (404, 410):
            raise NotFoundError(message)
        if status in (408, 429) or status >= 500 or retry_after:
            error = TransientError(message, "try again later")
            with suppress(urllib3.exceptions.InvalidHeader):
                error.retry_after = urllib3.Retry().parse_retry_after(retry_after or "0")
            raise error
        raise RegistryError(message, self._login_hint if status in (401, 403) else _UNREACHABLE)


def _cause(error: BaseException) -> str:
    """Describe the innermost error. The outer ones quote the URL, which may hold a credential."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    if isinstance(error, TimeoutError):
        return "no answer in time (KERNELPKG_TIMEOUT)"
    if isinstance(error, OSError) and not isinstance(error, requests.RequestException):
        return error.strerror or str(error)
    return type(error).__name__
