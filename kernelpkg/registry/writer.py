"""Write to a registry. Blobs go first and the index last, so no reader sees half a release."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from kernelpkg import log
from kernelpkg.errors import RegistryError
from kernelpkg.model import codec, limits
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.identity import summarise
from kernelpkg.model.index import Blob, Index, rebinding
from kernelpkg.registry import retry, store, trust
from kernelpkg.registry.keys import load_key
from kernelpkg.registry.page import render_page
from kernelpkg.registry.reader import Registry
from kernelpkg.registry.trust import Envelope
from kernelpkg.threads import in_parallel

_ROUNDS = 60


class Writer:
    def __init__(self, registry: Registry, key_files: Sequence[str] = ()) -> None:
        self.registry = registry
        self.changed = False
        self._keys = [load_key(Path(file)) for file in key_files]
        self._catalogued: set[str] = set()

    def prepare(self, create: bool = True) -> bool:
        """Return True if the registry exists. With `create`, make it, or raise if read-only."""
        if create:
            self._swap(store.CATALOG, lambda: None)
            return True
        with suppress(store.NoRegistryError):
            self.registry.names()
            return True
        return False

    def current(self, name: str) -> Envelope | None:
        """Return a module's index. It must be trusted, since signing it again endorses it all."""
        if (envelope := self.registry.envelope(name)) is None:
            return None
        settings = self.registry.settings
        trusted = [*settings.trusted_keys, *map(trust.public_key, self._keys)]
        if not self.registry.store.remote:
            trusted += envelope.signatures  # whoever can write the folder is trusted
        lenient = settings.allow_unsigned or not (self._keys and self.registry.store.remote)
        with self.registry.in_use():
            trust.is_vouched(envelope, trusted, unsigned_is_fine=lenient)
        return envelope

    @property
    def signs(self) -> bool:
        return bool(self._keys)

    def check_label(self, index: Index, version: str, bundle: Bundle) -> None:
        """Raise if `version` is already published from other sources than `bundle`'s."""
        others = {listing.sources_id: listing for listing in index.labelled(version)}
        others.pop(bundle.sources_id, None)
        for listing in others.values():
            if differences := rebinding(self.registry.record(index.name, listing), bundle):
                raise used_label(index.name, version, differences)

    def upload(self, blobs: Mapping[Blob, Path]) -> None:
        files = {store.blob_path(blob): path for blob, path in blobs.items()}
        with self.registry.in_use():
            retry.retrying(lambda: self.registry.store.put(files), self.registry.settings.timeout)

    def update(
        self, name: str, change: Callable[[Index], Index], offer: Envelope | None = None
    ) -> None:
        """Apply `change` to a module's index, and retry if another writer changed it meanwhile.

        If the result equals the index in `offer`, copy that one with its signatures.
        """
        own = set(map(trust.public_key, self._keys))

        def compose() -> bytes | None:
            envelope = self.current(name)
            old = envelope.index if envelope else Index(name)
            new = change(old)
            signers = set(envelope.signatures if envelope else ())
            if new == old and (envelope is None or own in (set(), signers)):
                return None
            if offer and not own and offer.index.serial > old.serial and _alike(offer, new):
                data, new_signers = offer.data, set(offer.signatures)
            else:
                data, new_signers = trust.sign(new._replace(serial=old.serial + 1), self._keys), own
            if envelope:
                self._check_replacing(envelope, new_signers)
            self._catalogue(name)
            return data

        self.changed |= self._swap(store.index_path(name), compose)

    def finish(self) -> None:
        """Bring the registry's web page up to date, if anything has changed."""

        def compose() -> bytes:
            envelopes = in_parallel(self.registry.envelope, self.registry.names(), 8)
            return render_page([envelope.index for envelope in envelopes if envelope]).encode()

        if self.changed:
            self._swap(store.PAGE, compose)

    def _check_replacing(self, old: Envelope, signers: set[str]) -> None:
        what = f"the index of {old.index.name} at {self.registry.url}"
        if not old.is_understood:
            raise RegistryError(f"{what} holds what this release would lose", "upgrade kernelpkg")
        if old.signatures and not signers:
            raise RegistryError(f"{what} is signed", "pass --key, or its clients would refuse it")
        for key in old.signatures.keys() - signers:
            log.warn_once(
                f"{what} is no longer signed by {key}, so a client that trusts only that key "
                "will refuse it; if that is a mistake, run this again with its --key"
            )

    def _catalogue(self, name: str) -> None:
        def compose() -> bytes | None:
            self._catalogued = set(self.registry.names())
            if name in self._catalogued:
                return None
            return codec.encode({"modules": sorted({*self._catalogued, name})})

        if name not in self._catalogued:
            self._swap(store.CATALOG, compose)
            self._catalogued.add(name)

    def _swap(self, path: str, compose: Callable[[], bytes | None]) -> bool:
        """Replace a file with `compose()`, unless that is None. Return True if it was written."""
        files, patience = self.registry.store, self.registry.settings.timeout
        for round_ in range(_ROUNDS):
            with self.registry.in_use():
                revision = retry.retrying(partial(files.revision, path), patience)
            if (data := compose()) is None:
                return False
            with self.registry.in_use():
                if len(data) > limits.INDEX_BYTES and path != store.PAGE:
                    raise RegistryError(f"{path} would pass its size limit", "start a new registry")
                log.debug("writing %s/%s", files.url, path)
                if retry.retrying(partial(files.swap, path, data, revision), patience):
                    return True
            time.sleep(random.uniform(0, min(2.0, 0.02 * 2**round_)))
        raise RegistryError(f"{path} at {self.registry.url} keeps changing", "try again")


def used_label(name: str, version: str, differences: list[str]) -> RegistryError:
    suggestion = f"{version.partition('+')[0]}+patched{'2' if '+patched' in version else ''}"
    return RegistryError(
        f"{name}=={version} is already published from other sources: {summarise(differences)}",
        f'give these sources a label of their own, as in version = "{suggestion}"',
    )


def _alike(envelope: Envelope, index: Index) -> bool:
    def content(index: Index) -> object:
        yanks = {codec.canonical(yank.to_json()) for yank in index.yanks}
        return {listing.digest: listing for listing in index.bundles}, yanks

    return envelope.is_understood and content(envelope.index) == content(index)
