"""A registry in a repository of an OCI registry, such as Harbor, ECR or Docker Hub.

Each file is a blob. One that changes, such as an index, is the layer of a manifest whose tag is
made from its path. The others are found by their hash, and are listed in tagged manifests only so
that the registry keeps them and other tools copy them.
"""

import hashlib
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path

from kernelpkg.errors import FormatError, InputError
from kernelpkg.files import unique_name
from kernelpkg.model import codec, names
from kernelpkg.model.codec import Json, sha256
from kernelpkg.registry.oci import swap
from kernelpkg.registry.oci.api import MANIFEST, Api, Body
from kernelpkg.registry.oci.login import DOCKER_HUB
from kernelpkg.registry.store import Chunks, NotFoundError, split_url
from kernelpkg.settings import Settings

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_URL = rf"(?i:oci://([a-z0-9.-]+|\[[0-9a-f:]+\])(:[0-9]+)?)/({_PART}(?:/{_PART})*)"
_BLOB = re.compile(r"blobs/../([0-9a-f]{64})\.zst")
_CONFIG = b"{}"
_LAYERS = 100  # in one manifest


class OciStore:
    remote = True

    def __init__(self, url: str, settings: Settings) -> None:
        self.url = url.rstrip("/")
        if not (match := split_url(url) and re.fullmatch(_URL, self.url)):
            raise InputError(
                "an OCI registry's URL is not of the form oci://HOST[:PORT]/REPO",
                "write REPO in lower case and with no tag; a password goes in `docker login`",
            )
        host = match[1].lower() + (match[2] or "")
        host = DOCKER_HUB if host in ("docker.io", "index.docker.io") else host
        self._api = Api(host, match[3], settings)

    def read(self, path: str, start: int = 0) -> Chunks:
        if blob := _BLOB.fullmatch(path):
            yield from self._api.read(blob[1], path, start)
        elif manifest := self._api.get(_tag_of(path)):
            try:
                yield from self._api.read(_layer_of(manifest, path), path, start)
            except NotFoundError:  # it must not pass for a module that was never published
                raise FormatError(f"{path} has a tag, but its blob is gone") from None
        else:
            raise NotFoundError(f"there is no tag for {path}")

    def check_writable(self) -> None:
        self._api.upload(sha256(_CONFIG), io.BytesIO(_CONFIG))

    def put(self, files: Mapping[str, Path]) -> None:
        layers = []
        for path, source in sorted(files.items()):
            with source.open("rb") as file:
                layers.append(self._layer(path, file))
        for start in range(0, len(layers), _LAYERS):
            manifest = self._manifest(layers[start : start + _LAYERS], {})
            self._api.set(f"blobs-{sha256(manifest)[:32]}", manifest)

    def revision(self, path: str) -> str | None:
        """Return the file's manifest, in hex."""
        self._api.intend_to_push()
        manifest = self._api.get(_tag_of(path))
        return manifest.hex() if manifest else None

    def swap(self, path: str, data: bytes, revision: str | None) -> bool:
        new = self._manifest(
            [self._layer(path, io.BytesIO(data))], {"kernelpkg.write": unique_name()}
        )
        return swap.swap(self._api, _tag_of(path), bytes.fromhex(revision or "") or None, new)

    def _manifest(self, layers: list[Json], annotations: dict[str, str]) -> bytes:
        config = self._blob(io.BytesIO(_CONFIG), "application/vnd.kernelpkg.config.v1+json")
        manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}
        return codec.canonical(codec.without_empty(manifest | {"annotations": annotations}))

    def _layer(self, path: str, file: Body) -> Json:
        layer = self._blob(file, "application/vnd.kernelpkg.file.v1")
        return layer | {"annotations": {"org.opencontainers.image.title": path}}

    def _blob(self, file: Body, kind: str) -> Json:
        """Upload a blob, unless it is there, and return its descriptor."""
        if not self._api.has(digest := hashlib.file_digest(file, "sha256").hexdigest()):
            self._api.upload(digest, file)
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": file.seek(0, io.SEEK_END)}


def _tag_of(path: str) -> str:
    """Return a tag that only this path has. A tag holds 128 letters, digits and _ . - at most."""
    return f"{re.sub(r'[^A-Za-z0-9_.]', '-', path)[:80]}-{sha256(path.encode())[:16]}"


def _layer_of(manifest: bytes, path: str) -> str:
    try:
        (layer,) = json.loads(manifest)["layers"]
        return names.check_digest(layer["digest"].removeprefix("sha256:"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise FormatError(f"the manifest of {path} is malformed") from None
