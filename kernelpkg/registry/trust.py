"""The rules for trusting a registry's index. There is no I/O here.

An index has the hash of each `bundle.json`, which has the hash of each file. So one signature over
an index covers every byte that is loaded through it. A trusted index is called *vouched for*.

- If the user trusts any keys and the index is signed, one of those keys must have signed it.
- Otherwise an index is vouched for only if it is in a local folder or the user allows it.
- Any other index serves only to locate the bundles of a lock file.
- A remote index must not be older than one that was seen before.
- A module's own registry answers only to that module's keys, whatever the user trusts or allows.
"""

import base64
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from kernelpkg.errors import InputError, RegistryError
from kernelpkg.model import codec
from kernelpkg.model.codec import Json
from kernelpkg.model.index import Index

_SCHEME = "ed25519:"
_CONTEXT = b"kernelpkg index\n"  # so that no other signature by the same key passes for one


class TrustError(RegistryError):
    """An index is well formed, but is not trusted."""


@dataclass(frozen=True)
class Envelope:
    """An index as it is stored: `data` is the whole file, and `message` the part that is signed."""

    data: bytes
    index: Index
    message: bytes
    signatures: Mapping[str, str]

    @property
    def is_understood(self) -> bool:
        """Return True if rewriting `index` would keep every field, even a later release's."""
        return self.message == _CONTEXT + codec.canonical(self.index.to_json())


def sign(index: Index, keys: Iterable[Ed25519PrivateKey]) -> bytes:
    document = index.to_json()
    message = _CONTEXT + codec.canonical(document)
    signatures = {public_key(key): _to_text(key.sign(message)) for key in keys}
    return codec.encode({"index": document, "signatures": signatures})


def open_envelope(data: bytes, name: str) -> Envelope:
    def read(document: Json) -> Envelope:
        index = Index.from_json(document["index"])
        if index.name != name:
            raise ValueError(f"it is the index of {index.name}")
        message = _CONTEXT + codec.canonical(document["index"])
        return Envelope(data, index, message, codec.expect_table(document["signatures"], str))

    return codec.decode(data, f"the index of {name}", read)


def is_vouched(
    envelope: Envelope, trusted: Collection[str], *, unsigned_is_fine: bool, locked: bool = False
) -> bool:
    """Return True if the index is trusted, False if only a lock file may use it, or else raise."""
    what = f"the index of {envelope.index.name}"
    if trusted and envelope.signatures:
        ours = [key for key in envelope.signatures if key in trusted]
        if not ours:
            raise TrustError(
                f"{what} is signed by {_signers(envelope)}, which is not a trusted key",
                "if the publisher has changed keys, add the new one to KERNELPKG_TRUSTED_KEYS",
            )
        if not any(_verifies(envelope, key) for key in ours):
            raise TrustError(f"{what} was altered after it was signed", "tell its publisher")
        return True
    if unsigned_is_fine or locked:
        return unsigned_is_fine
    if envelope.signatures:
        raise TrustError(
            f"{what} is signed by {_signers(envelope)}, and no key is trusted",
            "get the public key from the publisher, and put it in KERNELPKG_TRUSTED_KEYS",
        )
    raise TrustError(
        f"{what} is unsigned",
        "publish it with --key, use a lock file, or set KERNELPKG_ALLOW_UNSIGNED=1",
    )


def is_vouched_by_own(envelope: Envelope, keys: Collection[str], locked: bool) -> bool:
    """As `is_vouched`, for a module's own registry. Only a folder may come with no `keys`."""
    if not keys or any(key in keys and _verifies(envelope, key) for key in envelope.signatures):
        return True
    if locked and not envelope.signatures:
        return False
    if envelope.signatures.keys() & set(keys):
        fault = "was altered after it was signed"
    elif envelope.signatures:
        fault = f"is signed by {_signers(envelope)}, which is not the manifest's public_key"
    else:
        fault = "is unsigned, and the manifest names a public_key"
    hint = "upgrade the package that holds the module, or tell its author"
    raise TrustError(f"the index of {envelope.index.name} {fault}", hint)


def check_fresh(index: Index, newest_seen: int) -> None:
    """Refuse an index older than one already seen. It is validly signed, but may lack a yank."""
    if index.serial < newest_seen:
        raise TrustError(
            f"the index of {index.name} is older than one already seen "
            f"(serial {index.serial}, after {newest_seen})",
            "a stale mirror or proxy may be serving it; if the registry was restored on purpose, "
            "delete the module's folder under seen/ in the cache",
        )


def public_key(key: Ed25519PrivateKey) -> str:
    return _SCHEME + _to_text(key.public_key().public_bytes_raw())


def check_public_keys(texts: Iterable[str]) -> None:
    for number, text in enumerate(texts, 1):
        try:
            _parse_public_key(text)
        except ValueError:
            raise InputError(  # not quoted: it might be a private key
                f"entry {number} of KERNELPKG_TRUSTED_KEYS is not a public key",
                f"use the line that `kernelpkg keygen` printed, which starts with {_SCHEME}",
            ) from None


def _verifies(envelope: Envelope, key: str) -> bool:
    try:
        _parse_public_key(key).verify(_from_text(envelope.signatures[key]), envelope.message)
    except (InvalidSignature, ValueError):
        return False
    return True


def _signers(envelope: Envelope) -> str:
    return " and ".join(key[:60] for key in list(envelope.signatures)[:3])


def _parse_public_key(text: str) -> Ed25519PublicKey:
    if not text.startswith(_SCHEME):
        raise ValueError(text)
    return Ed25519PublicKey.from_public_bytes(_from_text(text.removeprefix(_SCHEME)))


def _to_text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _from_text(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")
