"""Private keys on disk: unencrypted PKCS #8 in PEM, as OpenSSL reads and writes them."""

import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from kernelpkg.errors import InputError
from kernelpkg.files import read_users_file, writing_to
from kernelpkg.model.limits import MIB


def create_key(path: Path) -> Ed25519PrivateKey:
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with writing_to(path):
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise InputError(
                f"{path} exists, and is never overwritten", "name a new file"
            ) from None
        with open(descriptor, "wb") as file:
            file.write(pem)
    return key


def load_key(path: Path) -> Ed25519PrivateKey:
    pem = read_users_file(path, MIB)
    try:
        key = serialization.load_pem_private_key(pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(
            f"{path} is not an unencrypted Ed25519 private key", "`kernelpkg keygen FILE` makes one"
        )
    return key
