"""Registries: static files in a folder, on HTTP(S), on the Hugging Face Hub or on S3."""

from pathlib import Path
from urllib.parse import unquote

from kernelpkg.errors import InputError
from kernelpkg.registry.folder import FolderStore
from kernelpkg.registry.reader import Registry
from kernelpkg.registry.store import Store, redact
from kernelpkg.settings import Settings


def open_registry(url: str, settings: Settings) -> Registry:
    """Open a registry, without a request. Only that kind of store's client is imported."""
    return Registry(_open_store(url, settings), settings)


def _open_store(url: str, settings: Settings) -> Store:
    scheme, is_url, rest = url.partition("://")
    if not is_url:
        return FolderStore(Path(url).expanduser().absolute(), settings.timeout)
    match scheme.lower():
        case "file":
            return FolderStore(Path(unquote(rest)).absolute(), settings.timeout)
        case "http" | "https":
            from kernelpkg.registry.http import HttpStore

            return HttpStore(url, settings)
        case "hf":
            from kernelpkg.registry.hub import HubStore

            return HubStore(url, settings)
        case "s3":
            from kernelpkg.registry.s3 import S3Store

            return S3Store(url, settings)
    raise InputError(
        f"unknown kind of registry: {redact(url)}",
        "give a folder, https://HOST/PATH, hf://ORG/REPO or s3://BUCKET/PREFIX",
    )
