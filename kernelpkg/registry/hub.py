"""A registry in a model or dataset repository on the Hugging Face Hub."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

from kernelpkg.errors import InputError, KernelpkgError, RegistryError
from kernelpkg.registry.http import Bearer, Client
from kernelpkg.registry.store import Chunks, TransientError
from kernelpkg.settings import Settings

_LOGIN = "set HF_TOKEN or run `hf auth login`"
_NETWORK = "check the network and HF_ENDPOINT"
_CONFLICTS = (409, 412)


class HubStore:
    """Reads go through `http.Client`, to have its limits and to avoid the Hub's own cache."""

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
        self._api = hub.HfApi(library_name="kernelpkg")
        self._exists = False
        token = hub.get_token()
        self._client = Client(Bearer(token) if token else None, settings, _LOGIN)

    def read(self, path: str, start: int = 0) -> Chunks:
        with _translated():
            url = hub.hf_hub_url(self._repo, path, repo_type=self._type, revision=self._branch)
        return self._client.read(url, path, start)

    def put(self, files: Mapping[str, Path]) -> None:
        if files and not self._commit(files, "Add blobs", None):
            raise TransientError("another commit is in progress", "try again")

    def revision(self, path: str) -> str | None:
        """Return the head commit, because the Hub compares commits and not files."""
        with _translated():
            self._create()
            return self._api.repo_info(self._repo, repo_type=self._type, revision=self._branch).sha

    def swap(self, path: str, data: bytes, revision: str | None) -> bool:
        return self._commit({path: data}, f"Update {path}", revision)

    def _create(self) -> None:
        """Create the repository, as a private one, and the branch, if they are missing."""
        if self._exists:
            return
        try:
            self._api.repo_info(self._repo, repo_type=self._type, revision=self._branch)
        except (RepositoryNotFoundError, RevisionNotFoundError) as missing:
            if isinstance(missing, RepositoryNotFoundError):
                self._api.create_repo(self._repo, repo_type=self._type, private=True, exist_ok=True)
            if self._branch:
                self._api.create_branch(
                    self._repo, repo_type=self._type, branch=self._branch, exist_ok=True
                )
        self._exists = True

    def _commit(self, files: Mapping[str, Path | bytes], message: str, parent: str | None) -> bool:
        with _translated():
            self._create()
            try:
                self._api.create_commit(
                    self._repo,
                    [hub.CommitOperationAdd(path, content) for path, content in files.items()],
                    commit_message=message,
                    repo_type=self._type,
                    revision=self._branch,
                    parent_commit=parent,
                )
            except HfHubHTTPError as error:
                if error.response.status_code in _CONFLICTS:
                    return False
                raise
        return True


@contextmanager
def _translated() -> Iterator[None]:
    if hub.constants.HF_HUB_OFFLINE:
        raise RegistryError("HF_HUB_OFFLINE is set", "unset it, or use a folder registry")
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        message = f"HTTP {status} from the Hub: {error.server_message or 'refused'}"
        if status == 429 or status >= 500:
            raise TransientError(message, "try again later") from None
        raise RegistryError(message, f"{_LOGIN}, with a token that may write") from None
    except KernelpkgError:
        raise
    except Exception as error:  # its HTTP library, and so its errors, change between releases
        raise TransientError(f"cannot reach the Hub: {type(error).__name__}", _NETWORK) from None
