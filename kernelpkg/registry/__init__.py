"""Registries: static files in a folder, on HTTP(S), the Hugging Face Hub, S3 or an OCI registry."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from kernelpkg.errors import InputError
from kernelpkg.model.manifest import Manifest
from kernelpkg.registry.folder import FolderStore
from kernelpkg.registry.reader import Registry
from kernelpkg.registry.store import Store, redact
from kernelpkg.settings import Settings
from kernelpkg.sources.own_registry import filed_as


def open_registry(url: str, settings: Settings) -> Registry:
    """Open a registry, without a request. Only that kind of store's client is imported."""
    return Registry(_open_store(url, settings), settings)


def open_own_registry(manifest: Manifest, settings: Settings) -> Registry:
    """Open the registry that a manifest names, with its keys in place of the user's."""
    own = settings._replace(trusted_keys=tuple(manifest.public_key.split()))
    return Registry(_open_store(manifest.registry, own), own, filed_as(manifest))


def _open_store(url: str, settings: Settings) -> Store:
    scheme, is_url, rest = url.partition("://")
    if not is_url:
        return _open_folder(Path(os.path.expanduser(url)), settings)
    match scheme.lower():
        case "file":
            return _open_folder(Path(unquote(rest)), settings)
        case "http" | "https":
            from kernelpkg.registry.http import HttpStore

            return HttpStore(url, settings)
        case "hf":
            from kernelpkg.registry.hub import HubStore

            return HubStore(url, settings)
        case "s3":
            from kernelpkg.registry.s3 import S3Store

            return S3Store(url, settings)
        case "oci":
            from kernelpkg.registry.oci import OciStore

            return OciStore(url, settings)
    raise InputError(
        f"unknown kind of registry: {redact(url)}",
        "give a folder, https://HOST/PATH, hf://ORG/REPO, s3://BUCKET/PREFIX or oci://HOST/REPO",
    )


def _open_folder(path: Path, settings: Settings) -> Store:
    """Open a folder, unless it is missing and looks like a mistyped URL's USER:PASSWORD@HOST."""
    path = path.absolute()
    existing = next(filter(os.path.exists, (path, *path.parents)))
    if re.search("(?s):.*@", str(path.relative_to(existing))):
        raise InputError(
            "a registry is not a folder, and looks like a URL with a password",
            "start the URL with https://; if it is meant to be a folder, create it first",
        )
    return FolderStore(path, settings.timeout)
