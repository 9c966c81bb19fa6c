"""A registry in a model or dataset repository on the Hugging Face Hub."""

import os
import re
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

from kernelpkg.errors import InputError, KernelpkgError, RegistryError
from kernelpkg.registry import failures
from kernelpkg.registry.client import (
    SLOWEST_UPLOAD,
    Bearer,
    Client,
    check_cas,
    named_cas,
    token_for,
)
from kernelpkg.registry.store import CATALOG, Chunks, TransientError
from kernelpkg.settings import Settings
from kernelpkg.threads import within

T = TypeVar("T")

_LOGIN = "set HF_TOKEN or run `hf auth login`"
_NETWORK = "check the network and HF_ENDPOINT"
_CONFLICTS = (409, 412)
_TIMEOUTS_PER_CALL = 4  # a call makes several requests, and the Hub gives a commit 60 s

_one_call = threading.Lock()


class HubStore:
    """Reads go through `Client`, to have its limits and to avoid the Hub's own cache."""

    remote = True

    def __init__(self, url: str, settings: Settings) -> None:
        self.url = url.rstrip("/")
        match = re.fullmatch(r"(?i:hf)://(datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", self.url)
        if not match:
            raise InputError(
                "a Hub registry's URL is not of the form hf://[datasets/]ORG/REPO[@REVISION]",
                "correct the URL; a token goes in HF_TOKEN",
            )
        self._type = "dataset" if match[1] else "model"
        self._repo = match[2]
        self._branch = match[3]
        self._settings = settings
        self._exists = False
        self._client = Client(settings, _LOGIN)

    def read(self, path: str, start: int = 0) -> Chunks:
        with _translated():
            url = hub.hf_hub_url(self._repo, path, repo_type=self._type, revision=self._branch)
            token = self._token()
        return self._client.read(url, path, start, Bearer(token) if token else None)

    def check_writable(self) -> None:
        """Ask how to upload a file. That needs the right to write, and is not a commit."""
        files = [hub.CommitOperationAdd(CATALOG, b"")]
        self._call(
            lambda api: api.preupload_lfs_files(
                self._repo, files, repo_type=self._type, revision=self._branch
            )
        )

    def put(self, files: Mapping[str, Path]) -> None:
        if files and not self.commit(files, None):
            raise TransientError("another commit is in progress", "try again")

    def revision(self, path: str) -> str | None:
        """Return the head commit, because the Hub compares commits and not files."""
        return self._call(self._head)

    def swap(self, path: str, data: bytes, revision: str | None) -> bool:
        return self.commit({path: data}, revision)

    def commit(self, files: Mapping[str, Path | bytes], revision: str | None) -> bool:
        def send(api: hub.HfApi) -> bool:
            try:
                api.create_commit(
                    self._repo,
                    [hub.CommitOperationAdd(path, content) for path, content in files.items()],
                    commit_message=f"Update {', '.join(sorted({p.split('/')[0] for p in files}))}",
                    repo_type=self._type,
                    revision=self._branch,
                    parent_commit=revision,
                )
            except HfHubHTTPError as error:
                if error.response.status_code in _CONFLICTS:
                    return False
                raise
            return True

        sizes = (len(f) if isinstance(f, bytes) else f.stat().st_size for f in files.values())
        return self._call(send, sum(sizes))

    def _head(self, api: hub.HfApi) -> str | None:
        return api.repo_info(self._repo, repo_type=self._type, revision=self._branch).sha

    def _create(self, api: hub.HfApi) -> None:
        """Create the repository, as a private one, and the branch, if they are missing."""
        try:
            self._head(api)
        except (RepositoryNotFoundError, RevisionNotFoundError) as missing:
            if isinstance(missing, RepositoryNotFoundError):
                api.create_repo(self._repo, repo_type=self._type, private=True, exist_ok=True)
            if self._branch:
                api.create_branch(
                    self._repo, repo_type=self._type, branch=self._branch, exist_ok=True
                )
        self._exists = True

    def _token(self) -> str | None:
        """Return the token of this moment, since one from a login may expire during a build."""
        return token_for(hub.constants.ENDPOINT, self._settings) or hub.get_token()

    def _call(self, call: Callable[[hub.HfApi], T], upload: int = 0) -> T:
        """Return `call(api)` once the repository exists, in time: the library has no time-out."""

        def in_repository() -> T:
            api = hub.HfApi(library_name="kernelpkg", token=self._token())
            if not self._exists:
                self._create(api)
            return call(api)

        seconds = _TIMEOUTS_PER_CALL * self._settings.timeout + upload / SLOWEST_UPLOAD
        with _one_call, _configured(self._settings), _translated():
            return within(seconds, in_repository)


@contextmanager
def _configured(settings: Settings) -> Iterator[None]:
    """Quieten the library, and give it our CAs and no ~/.netrc, which would replace the token.

    Variables are the only way that suits all its releases, and its uploader, which is in Rust.
    """
    hub.utils.disable_progress_bars()  # type: ignore[attr-defined]
    hub.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    variables = {"NETRC": os.devnull}
    if cas := named_cas(settings):
        check_cas(hub.constants.ENDPOINT, cas)
        openssl = "SSL_CERT_DIR" if os.path.isdir(cas) else "SSL_CERT_FILE"
        variables |= {openssl: cas, "REQUESTS_CA_BUNDLE": cas}
    elif system := ssl.get_default_verify_paths().cafile:
        variables["REQUESTS_CA_BUNDLE"] = system  # before 1.0, it trusts only certifi's
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _translated() -> Iterator[None]:
    if hub.constants.HF_HUB_OFFLINE:
        raise RegistryError("HF_HUB_OFFLINE is set", "unset it, or use a folder registry")
    try:
        yield
    except HfHubHTTPError as error:
        status, headers = error.response.status_code, error.response.headers
        message = f"HTTP {status} from the Hub: {error.server_message or 'refused'}"
        login = f"{_LOGIN}, with a token that may write"
        raise failures.refusal(status, headers, message, login) from None
    except KernelpkgError:
        raise
    except Exception as error:  # its HTTP library, and so its errors, change between releases
        proxy = failures.proxy_for(hub.constants.ENDPOINT)
        raise failures.no_answer(error, "cannot reach the Hub", proxy, _NETWORK) from None
