"""Measured times, kept in the cache at tuning/NAME/BUNDLE/MODEL/DEVICE/KEY.json.

GPUs of one model differ in clocks, power limits and memory. So a device's *own* records are those
measured on it, and those of another device of its model are *shipped*.
"""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.cache.layers import Cache, segments_of
from kernelpkg.cache.scratch import write_in
from kernelpkg.errors import FormatError, HostError
from kernelpkg.files import list_folder, read_bounded, write_atomically, writing_to
from kernelpkg.model import codec, limits
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.codec import Json
from kernelpkg.settings import Settings

Times = Mapping[str, float]  # microseconds, by variant
Results = Mapping[int, Times]  # by bucket


class Device(NamedTuple):
    model: str
    uuid: str


class TuningRecords:
    """The times of one workload, such as one shape of top-k, for one bundle on one device."""

    def __init__(self, settings: Settings, bundle: Bundle, device: Device, key: str) -> None:
        self._cache = Cache(settings)
        self._exchange = settings.tuning_folder  # how `record` and `run` collect and bring results
        self._use_shipped = settings.shipped_tuning
        self._subject = {"bundle": bundle.digest, "model": device.model, "key": key}
        below = Path(bundle.digest, _segment(device.model))
        self._folders = [name / below for name in segments_of(bundle.name)]
        self._device, self._file = _segment(device.uuid), f"{_segment(key)}.json"

    def own(self) -> list[Results]:
        """Return this device's records, from the last layer to the first."""
        folders = (top / folder for top in self._tops() for folder in self._folders)
        return [self._read(folder / self._device / self._file) for folder in folders]

    def shipped(self) -> Iterator[Results]:
        """Yield the records of every device of this model, if the user has allowed them."""
        tops = [*filter(None, [self._exchange]), *self._tops()] if self._use_shipped else []
        for folder in (top / folder for top in tops for folder in self._folders):
            for device in list_folder(folder):
                yield self._read(folder / device / self._file)

    def save(self, measured: Results) -> None:
        """Add to this device's record. If it cannot be written, only warn."""
        kept = {bucket: t for results in reversed(self.own()) for bucket, t in results.items()}
        relative = self._folders[0] / self._device / self._file
        data = self._encode({**kept, **measured})
        try:
            if measured:
                with writing_to(self._cache.writable):
                    write_in(self._cache.writable, self._cache.writable / "tuning" / relative, data)
            if self._exchange and (kept or measured):
                with writing_to(self._exchange):
                    write_atomically(self._exchange / relative, data)
                    if measured:
                        (self._exchange / relative).with_suffix(".measured").touch()
        except HostError as error:
            log.warn_once(f"the tuning results are not kept: {error}")

    def _tops(self) -> list[Path]:
        return [layer / "tuning" for layer in reversed(self._cache.layers)]

    def _encode(self, results: Results) -> bytes:
        body = self._subject | {"times": {str(b): dict(times) for b, times in results.items()}}
        return codec.encode({**body, "sha256": codec.digest_of(body)})

    def _read(self, path: Path) -> Results:
        def read(document: Json) -> Results:
            times = codec.expect_table(document["times"], dict)
            if document["sha256"] != codec.digest_of(self._subject | {"times": times}):
                raise ValueError("it does not have its recorded hash")
            results = {int(bucket): codec.expect_table(t, float) for bucket, t in times.items()}
            if not all(0 <= time < math.inf for t in results.values() for time in t.values()):
                raise ValueError("a time is out of range")
            return results

        try:
            return codec.decode(read_bounded(path, limits.INDEX_BYTES), str(path), read)
        except FormatError as error:
            log.warn_once(f"a tuning record is ignored: {error.message}")
        except OSError:
            pass
        return {}


def _segment(text: str) -> str:
    return codec.digest_of(text)[:16]
