"""`run --push`: add what a start had to compile or tune to its APP."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.child import is_told_to_stop
from kernelpkg.capture.start import Start
from kernelpkg.capture.verdict import Report
from kernelpkg.errors import KernelpkgError
from kernelpkg.model.bundle import Bundle
from kernelpkg.settings import Settings

if TYPE_CHECKING:
    from kernelpkg.capture.libraries import Libraries


class Pusher:
    """Pushes to the first registry. A failure is a warning, and `outcome` says how it went."""

    def __init__(
        self, name: str, keys: Sequence[str], adapters: Sequence[CacheAdapter], settings: Settings
    ) -> None:
        self.outcome: dict[str, str | None] = {"version": None, "error": None}
        self._name = name
        self._keys = keys
        self._adapters = adapters
        self._settings = settings
        self._pushing = threading.Lock()
        self._pushed: list[Bundle] = []

    def push(self, start: Start, report: Report) -> None:
        """Push, unless the start took all that it needed from the APP."""
        outcomes = {event.outcome for event in report.modules}
        has_work = any(item.covered for item in report.work) or "compiled" in outcomes
        if not (has_work or "missed" in outcomes or self._name in report.unused):
            return
        from kernelpkg.capture.libraries import Libraries  # a warm start does not need it

        with self._pushing:
            try:
                libraries = start.libraries()
                if has_work and libraries.pending():  # the rest must not wait for a long build
                    self._push(start, Libraries(()))
                libraries.wait(start.pause)
                self._push(start, libraries)
            except Exception as error:  # whatever it is, the server must go on
                self._fail(error)

    def push_last(self, start: Start, report: Report) -> None:
        """Push after the command has ended, and give up on a signal to stop, which is blocked."""
        thread = threading.Thread(target=self.push, args=(start, report), daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # at the limit of processes
            self._fail(error)
        while thread.is_alive():
            if is_told_to_stop():
                self._fail(KernelpkgError("it was stopped by a signal"))
                return

    def _fail(self, error: Exception) -> None:
        self.outcome["error"] = str(getattr(error, "message", error))
        log.warn(f"cannot push to {self._name}: {error}")

    def _push(self, start: Start, libraries: "Libraries") -> None:
        from kernelpkg.fleet.publish import AppPublisher  # a warm start needs no registry code

        url = self._settings.registry[0]
        with scratch(Cache(self._settings)) as folder:
            recording = start.record(folder, self._name, libraries)
            for error in recording.errors:
                log.warn(f"not pushed: {error.message}")
            if not recording.manifests:
                self.outcome["error"] = next((error.message for error in recording.errors), None)
                return
            publisher = AppPublisher(
                self._name, url, self._keys, self._adapters, self._settings, is_whole=False
            )
            repeats = *start.app_versions, *self._pushed  # they hold some of this start's entries
            version, bundle, is_new = publisher.publish(recording, repeats)
        self._pushed.append(bundle)
        self.outcome["error"] = None
        if is_new:
            self.outcome["version"] = version
            log.info(f"pushed {self._name}=={version}")


def trusting(settings: Settings, key_files: Sequence[str]) -> Settings:
    """Return `settings` with these keys trusted too: a pod takes what its own key has signed."""
    from kernelpkg.registry.keys import load_key
    from kernelpkg.registry.trust import public_key

    try:
        own = [public_key(load_key(Path(file))) for file in key_files]
    except KernelpkgError as error:
        log.warn(f"nothing can be pushed: {error}")
        return settings
    return settings._replace(trusted_keys=tuple(dict.fromkeys([*settings.trusted_keys, *own])))
