"""The part of the OCI distribution API that a registry uses: blobs, manifests and logging in."""

import functools
import io
import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from urllib.parse import urljoin

import requests
from requests.auth import AuthBase, HTTPBasicAuth
from requests.utils import parse_dict_header

from kernelpkg.errors import RegistryError
from kernelpkg.model.codec import sha256
from kernelpkg.model.limits import MIB
from kernelpkg.registry import failures
from kernelpkg.registry.client import Bearer, Client, body_of, token_for
from kernelpkg.registry.oci.login import IDENTITY_TOKEN, Login, find_login
from kernelpkg.registry.store import Chunks, NotFoundError, TransientError
from kernelpkg.settings import Settings

Body = io.BytesIO | io.BufferedReader

MANIFEST = "application/vnd.oci.image.manifest.v1+json"

_LOOPBACK = re.compile(r"http://(localhost|127(\.[0-9]+){3}|\[::1\])(:[0-9]+)?(/|$)")
_ANSWER_BYTES = 4 * MIB  # the most that registries allow a manifest


class Api:
    """One repository. Each request is made once, or twice if the first is told to log in."""

    def __init__(self, host: str, name: str, settings: Settings) -> None:
        self._host, self._name, self._settings = host, name, settings
        self._origin = f"http://{host}"
        if not _LOOPBACK.match(self._origin):
            self._origin = f"https://{host.removesuffix(':443')}"
        self._url = f"{self._origin}/v2/{name}"
        self._hint = f"check the repository's name, and run `docker login {host}`"
        self._client = Client(settings, self._hint)
        self._token = token_for(self._origin, settings)
        self._auth: AuthBase = Bearer(self._token) if self._token else _Anonymous()
        self._actions = "pull"
        self._logging_in = threading.Lock()

    def intend_to_push(self) -> None:
        """Ask for the right to push too. Some registries refuse to pull a missing repository."""
        self._actions = "pull,push"

    def get(self, tag: str) -> bytes | None:
        headers = {"Accept": MANIFEST, "Cache-Control": "no-cache"}
        url = f"{self._url}/manifests/{tag}"
        with self._request("GET", url, f"get the tag {tag}", headers=headers) as response:
            return None if response.status_code == 404 else self._content(response)

    def set(self, tag: str, value: bytes) -> None:
        url, headers = f"{self._url}/manifests/{tag}", {"Content-Type": MANIFEST}
        self._write("PUT", url, f"write the tag {tag}", data=value, headers=headers)

    def mark(self, name: str) -> None:
        """Upload `name` as a blob. With no tag, the registry collects it in its own time."""
        self.upload(sha256(data := name.encode()), io.BytesIO(data))

    def is_marked(self, name: str) -> bool:
        return self.has(sha256(name.encode()))

    def has(self, digest: str) -> bool:
        url = f"{self._url}/blobs/sha256:{digest}"
        with self._request("HEAD", url, "look for a blob") as response:
            self._content(response)
            return response.status_code != 404

    def read(self, digest: str, path: str, start: int) -> Chunks:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        url = f"{self._url}/blobs/sha256:{digest}"
        with self._request("GET", url, f"get {path}", headers=headers) as response:
            if response.status_code == 404:
                raise NotFoundError(f"HTTP 404 for {path}")
            yield from body_of(response.raw, start)

    def upload(self, digest: str, file: Body) -> None:
        started = self._write("POST", f"{self._url}/blobs/uploads/", "start an upload")
        self._write(
            "PUT",
            urljoin(started.url, started.headers.get("Location")),
            "upload a blob",
            params={"digest": f"sha256:{digest}"},
            headers={"Content-Type": "application/octet-stream"},
            data=file,
            upload=file.seek(0, io.SEEK_END),
        )

    def _write(self, method: str, url: str, action: str, **options: Any) -> requests.Response:
        self.intend_to_push()
        with self._request(method, url, action, **options) as response:
            if response.status_code == 404:
                raise self._refusal(response, action)
            self._content(response)  # read to its end, so that the connection is kept
            return response

    @contextmanager
    def _request(
        self, method: str, url: str, action: str, **options: Any
    ) -> Iterator[requests.Response]:
        """Yield a success or a 404. Only the registry's own origin is given its credential."""
        is_ours = url.startswith(f"{self._origin}/")
        for may_log_in in (is_ours and not self._token, False):
            auth = self._auth if is_ours else _Anonymous()
            if isinstance(body := options.get("data"), Body):
                body.seek(0)
            with self._send(method, url, action, auth=auth, **options) as response:
                if response.ok or response.status_code == 404:
                    yield response
                    return
                if not (may_log_in and response.status_code == 401):
                    raise self._refusal(response, action)
            with self._logging_in:
                if self._auth is auth:  # or another thread has just logged in
                    self._auth = self._log_in(response.headers.get("WWW-Authenticate", ""))

    def _send(
        self, method: str, url: str, action: str, **options: Any
    ) -> AbstractContextManager[requests.Response]:
        """Make a request. As in Docker, one to loopback takes no proxy: it is not encrypted."""
        if _LOOPBACK.match(url):
            options["proxies"] = dict.fromkeys(("http", "https", "all"), "")
        return self._client.request(method, url, action, **options)

    def _log_in(self, challenge: str) -> AuthBase:
        """Answer a WWW-Authenticate header, with a password or with a token for this repository."""
        scheme, _, fields = challenge.partition(" ")
        login = find_login(self._host, self._settings.timeout)
        if scheme.lower() != "bearer":
            return _basic(login)
        asked = parse_dict_header(fields)  # type: ignore[no-untyped-call]
        realm = asked.get("realm") or ""
        if not (realm.startswith("https://") or all(map(_LOOPBACK.match, (self._origin, realm)))):
            raise RegistryError("it asks for a login without TLS", "tell the registry's operator")
        query = {
            "service": asked.get("service"),
            "scope": f"repository:{self._name}:{self._actions}",
        }
        send = functools.partial(self._send, url=realm, action="log in")
        if login and login.user == IDENTITY_TOKEN:
            query |= {"grant_type": "refresh_token", "refresh_token": login.secret}
            request = send("POST", data=query | {"client_id": "kernelpkg"}, auth=_Anonymous())
        else:
            request = send("GET", params=query, auth=_basic(login))
        with request as response:
            if not response.ok:
                raise self._refusal(response, "log in")
            try:
                answer = json.loads(self._content(response))
                return Bearer(answer.get("token") or answer["access_token"])
            except (ValueError, KeyError, AttributeError, TypeError):
                raise RegistryError("its login service gave no token", self._hint) from None

    def _content(self, response: requests.Response) -> bytes:
        """Read a short answer, in time. One that is too long is cut off, and so is malformed."""
        data, deadline = b"", time.monotonic() + self._settings.timeout
        for chunk in body_of(response.raw, 0):
            if len(data := data + chunk) > _ANSWER_BYTES:
                break
            if time.monotonic() > deadline:
                raise TimeoutError
        return data

    def _refusal(self, response: requests.Response, action: str) -> RegistryError:
        codes = re.findall(rb'"code": ?"([A-Z_]{1,40})"', self._content(response))
        status = b" ".join([b"HTTP %d" % response.status_code, *codes[:1]]).decode()
        message = f"cannot {action}: {status}"
        if b"MANIFEST_BLOB_UNKNOWN" in codes:  # Distribution hides a blob while it is uploaded anew
            return TransientError(message, "try again")
        return failures.refusal(response.status_code, response.headers, message, self._hint)


class _Anonymous(AuthBase):
    """No credential. With no `auth` at all, requests would read ~/.netrc."""

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        return request


def _basic(login: Login | None) -> AuthBase:
    return HTTPBasicAuth(login.user.encode(), login.secret.encode()) if login else _Anonymous()
