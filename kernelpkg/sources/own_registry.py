"""The registry that a manifest names for itself, and the name under which the cache keeps its word.

A library's registry vouches for that library's module alone. So all that comes from it is filed
under `NAME@ID`, where ID is a hash of the registry and its keys. No module has such a name, and
only a manifest with the same name, registry and keys looks there.
"""

import re
from pathlib import Path

from kernelpkg.errors import InputError
from kernelpkg.model import codec
from kernelpkg.model.manifest import Manifest
from kernelpkg.setting_lists import split_registries

_KEY = r"ed25519:[A-Za-z0-9_-]{43}"
_URL = r"(?i:https?|hf|s3|oci)://\S+"


def checked(manifest: Manifest, folder: str) -> Manifest:
    """Return a manifest with one spelling of its registry and keys. A path starts at `folder`."""
    keys = sorted(set(re.findall(r"[^\s,;]+", manifest.public_key)))
    registries = split_registries(manifest.registry, Path(folder))
    if not all(re.fullmatch(_KEY, key) for key in keys):
        raise InputError(  # not quoted: it might be a private key
            "public_key is not a public key",
            "use the line that `kernelpkg keygen` printed, which starts with ed25519:",
        )
    if not (keys or registries):
        return manifest._replace(registry="", public_key="")
    if len(registries) != 1:
        raise InputError(
            "registry names several registries" if registries else "public_key needs a registry",
            'name one, as in registry = "https://kernels.example.com"',
        )
    if "://" in registries[0] and not re.fullmatch(_URL, registries[0]):
        raise InputError(
            "registry is of an unknown kind", "give a folder, or an https, hf, s3 or oci URL"
        )
    if "://" in registries[0] and not keys:
        raise InputError(
            "a remote registry needs a public_key",
            "publish with --key, and add the line that `kernelpkg keygen` printed as public_key",
        )
    return manifest._replace(registry=registries[0].rstrip("/") or "/", public_key=" ".join(keys))


def filed_as(manifest: Manifest) -> str:
    """Return the cache's name for what a module's own registry supplies."""
    return f"{manifest.name}@{codec.digest_of([manifest.registry, manifest.public_key])[:32]}"
