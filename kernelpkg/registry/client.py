"""The HTTP client: which credential goes to which host, which CAs are trusted, and time-outs."""

import functools
import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase
from requests.utils import DEFAULT_CA_BUNDLE_PATH, DEFAULT_PORTS

from kernelpkg.errors import InputError, RegistryError
from kernelpkg.registry import failures
from kernelpkg.registry.store import CHUNK, Chunks, NoRegistryError, NotFoundError, split_url
from kernelpkg.settings import Settings
from kernelpkg.threads import within

SLOWEST_UPLOAD = 32 << 10  # bytes a second


class Bearer(AuthBase):
    def __init__(self, token: str) -> None:
        if not re.fullmatch(r"[!-~]+", token):
            raise InputError("a token holds a space or a special character", "check the token")
        self._token = token

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request


def token_for(url: str, settings: Settings) -> str | None:
    """Return the token that KERNELPKG_TOKENS gives to the host and port of `url`."""

    def address(text: str) -> tuple[str | None, int | None] | None:
        parts = split_url(text if "://" in text else f"{urlsplit(url).scheme}://{text}")
        return parts and (parts.hostname, parts.port or DEFAULT_PORTS.get(parts.scheme))

    pairs = (item.partition("=")[::2] for item in settings.tokens)
    tokens = {address(host.strip()): token.strip() for host, token in pairs}
    wanted = address("://".join(urlsplit(url)[:2]))
    return tokens.get(wanted) if wanted else None


def named_cas(settings: Settings) -> str | None:
    """Return the file or folder of CAs that the user has named in place of the system's."""
    others = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return str(settings.ca_bundle) if settings.ca_bundle else others


def check_cas(url: str, path: str | None) -> None:
    """Raise if `url` needs the CAs at `path`, and they cannot be read."""
    if path and url.lower().startswith("https:") and not os.access(path, os.R_OK):
        raise RegistryError(f"cannot read the CAs in {path}", "check KERNELPKG_CA_BUNDLE")


class Client:
    """Makes each request once. `login` says where the credentials go, for a refusal's hint."""

    def __init__(self, settings: Settings, login: str) -> None:
        self._session = _Session(settings)
        self._cas = named_cas(settings)
        self._timeout = settings.timeout
        self._login = login

    def read(self, url: str, path: str, start: int, auth: AuthBase | None) -> Chunks:
        """Yield the bytes of a registry's file `path`, which is at `url`, from `start` on."""
        headers = {"Accept-Encoding": "identity"}
        if not path.startswith("blobs/"):
            headers["Cache-Control"] = "no-cache"
        if start:
            headers["Range"] = f"bytes={start}-"
        with self.request("GET", url, f"get {path}", headers=headers, auth=auth) as response:
            self.check(response, path)
            yield from body_of(response.raw, start)

    @contextmanager
    def request(
        self, method: str, url: str, action: str, upload: int = 0, **options: Any
    ) -> Iterator[requests.Response]:
        """Yield a response with its body unread. A failure says "cannot `action`".

        `upload` is the size of the request's body, for which it is given more time.
        """
        check_cas(url, self._cas)
        options |= {"stream": True, "timeout": self._timeout, "verify": self._cas}
        send = functools.partial(self._session.request, method, url, **options)
        try:
            # DNS and slow headers can hang.
            with within(self._timeout + upload / SLOWEST_UPLOAD, send) as response:
                yield response
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            proxy = failures.proxy_for(url, options.get("proxies"))
            what = f"cannot {action}"
            raise failures.no_answer(error, what, proxy, failures.UNREACHABLE) from None

    def check(self, response: requests.Response, path: str) -> None:
        """Raise unless the response holds the file `path`."""
        status = response.status_code
        if status in (200, 206):
            return
        message = f"HTTP {status} for {path}"
        if (code := response.headers.get("X-Error-Code")) in ("RepoNotFound", "RevisionNotFound"):
            raise NoRegistryError(f"{message}: {code}", f"check the name, or {self._login}")
        if status in (404, 410):
            raise NotFoundError(message)
        raise failures.refusal(status, response.headers, message, self._login)


def body_of(response: urllib3.BaseHTTPResponse, start: int) -> Chunks:
    """Yield a file's bytes from `start` on as they arrive, also from a server with no ranges."""
    skip = 0 if response.status == 206 else start
    while chunk := response.read1(CHUNK, decode_content=True):
        yield chunk[skip:]
        skip = max(0, skip - len(chunk))


class _Session(requests.Session):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        for scheme in ("http://", "https://"):
            self.mount(scheme, _Adapter(pool_maxsize=32))

    def rebuild_auth(self, request: requests.PreparedRequest, response: requests.Response) -> None:
        """Choose a redirect's credential. requests alone lets ~/.netrc replace a configured one.

        Another host gets its own token, and only over TLS, since the user did not choose that URL.
        """
        old, new = str(response.request.url), str(request.url)
        if "Authorization" in request.headers and not self.should_strip_auth(old, new):  # type: ignore[no-untyped-call]
            return
        super().rebuild_auth(request, response)  # type: ignore[no-untyped-call]
        if new.startswith("https:") and (token := token_for(new, self._settings)):
            Bearer(token)(request)


class _Adapter(HTTPAdapter):
    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        """Trust the system's CAs, unless others are named. requests alone trusts only certifi's."""
        if verify is True and url.lower().startswith("https:"):
            conn.conn_kw["ssl_context"] = _default_tls()
        else:
            super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]


@functools.cache
def _default_tls() -> ssl.SSLContext:
    context = urllib3.util.create_urllib3_context()
    context.load_default_certs()
    context.load_verify_locations(DEFAULT_CA_BUNDLE_PATH)  # a slim image has no CAs of its own
    return context
