"""Write to a registry. Blobs go first and the index last, so no reader sees half a release."""

import random
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from kernelpkg import log
from kernelpkg.errors import InputError, KernelpkgError, RegistryError
from kernelpkg.model import codec, limits
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.identity import summarise
from kernelpkg.model.index import Blob, Index, Listing, rebinding
from kernelpkg.registry import store, trust
from kernelpkg.registry.keys import load_key
from kernelpkg.registry.page import render_page
from kernelpkg.registry.reader import Registry
from kernelpkg.registry.trust import Envelope
from kernelpkg.threads import in_parallel

Change = Callable[[Index], Index]

_ROUNDS = 60


class Writer:
    """Writes each change at once. Get one from `batch.open_writer`, and `finish` it."""

    def __init__(self, registry: Registry, key_files: Sequence[str] = ()) -> None:
        self.registry = registry
        self.changed = False
        self._keys = [load_key(Path(file)) for file in key_files]
        self._catalogued: set[str] = set()
        self._expected: set[str] = set()

    def prepare(self, create: bool = True) -> bool:
        """Return True if the registry exists. With `create`, make it, or raise if read-only."""
        if create:
            self.registry.ask(self.registry.store.check_writable)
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
        trusted = [*settings.trusted_keys, *self.signers]
        if not self.registry.store.remote:
            trusted += envelope.signatures  # whoever can write the folder is trusted
        lenient = settings.allow_unsigned or not (self._keys and self.registry.store.remote)
        with self.registry.in_use():
            trust.is_vouched(envelope, trusted, unsigned_is_fine=lenient)
        return envelope

    @property
    def signers(self) -> set[str]:
        """The public keys with which this writer signs."""
        return set(map(trust.public_key, self._keys))

    def require_key(self) -> None:
        """Raise if this writer has no key, and the registry's clients need a signature."""
        registry = self.registry
        if registry.store.remote and not (self._keys or registry.settings.allow_unsigned):
            raise InputError(
                f"{registry.url} is remote, so its clients would refuse an unsigned APP or module",
                "pass --key FILE; `kernelpkg keygen FILE` makes one",
            )

    def check_label(self, labelled: Iterable[Listing], version: str, bundle: Bundle) -> None:
        """Raise if the bundles `labelled` with `version` have other sources than `bundle`."""
        others = {listing.sources_id: listing for listing in labelled}
        others.pop(bundle.sources_id, None)
        for listing in others.values():
            if differences := rebinding(self.registry.record(bundle.name, listing), bundle):
                raise used_label(bundle.name, version, differences)

    def expect(self, names: Iterable[str]) -> None:
        """Announce modules that will be written, so that the catalog is rewritten only once."""
        self._expected.update(names)

    def upload(self, blobs: Mapping[Blob, Path]) -> None:
        """Upload blobs. Their files may be moved away."""
        files = {store.blob_path(blob): path for blob, path in blobs.items()}
        self.registry.ask(partial(self.registry.store.put, files))

    def update(self, name: str, change: Change, offer: Envelope | None = None) -> None:
        """Apply `change` to a module's index, and retry if another writer changed it meanwhile.

        If the result equals the index in `offer`, copy that one with its signatures.
        """
        path = store.index_path(name)

        def compose() -> dict[str, bytes]:
            if (data := self._compose(name, change, offer)) is None:
                return {}
            if name not in self._catalogued:
                self._replace(partial(self._catalog_with, {name, *self._expected}))
                self._catalogued |= {name, *self._expected}
            return {path: data}

        self.changed |= self._replace(compose, path)

    def settle(self) -> dict[str, KernelpkgError]:
        """Write any changes that were held back. Return the error of each module that failed."""
        return {}

    def finish(self) -> None:
        """Settle, or raise. Then bring the web page up to date, if anything has changed."""

        def compose() -> dict[str, bytes]:
            envelopes = in_parallel(self.registry.envelope, self.registry.names(), 8)
            return {store.PAGE: render_page(e.index for e in envelopes if e).encode()}

        for error in self.settle().values():
            raise error
        if self.changed:
            self._replace(compose, store.PAGE)

    def _compose(self, name: str, change: Change, offer: Envelope | None) -> bytes | None:
        """Return a module's index file after `change`, or None if it needs no writing."""
        own = self.signers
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
        return self._within_limit(store.index_path(name), data)

    def _catalog_with(self, names: Collection[str]) -> dict[str, bytes]:
        """Return the catalog by its path, with `names` added, or {} if it has them all."""
        self._catalogued = listed = set(self.registry.names())
        if listed.issuperset(names):
            return {}
        data = codec.encode({"modules": sorted(listed.union(names))})
        return {store.CATALOG: self._within_limit(store.CATALOG, data)}

    def _within_limit(self, path: str, data: bytes) -> bytes:
        if len(data) > limits.INDEX_BYTES:
            message = f"{path} at {self.registry.url} would pass its size limit"
            raise RegistryError(message, "start a new registry")
        return data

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

    def _replace(self, compose: Callable[[], dict[str, bytes]], path: str = store.CATALOG) -> bool:
        """Write the files of `compose()`, unless `path` changes meanwhile: then compose again.

        Return True if there were any. Only a `Repository` takes other files than `path`.
        """
        target = self.registry.store
        for round_ in range(_ROUNDS):
            revision = self.registry.ask(partial(target.revision, path))
            if not (files := compose()):
                return False
            log.debug("writing %s at %s", ", ".join(files), target.url)
            if isinstance(target, store.Repository):
                write = partial(target.commit, files, revision)
            else:
                write = partial(target.swap, path, files[path], revision)
            if self.registry.ask(write):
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
        yanks = {yank.fingerprint for yank in index.yanks}
        return {listing.digest: listing for listing in index.bundles}, yanks

    return envelope.is_understood and content(envelope.index) == content(index)
