"""Yanks. A yank withdraws sources, so it covers them under any version and any compiler."""

from collections.abc import Mapping
from typing import NamedTuple

from kernelpkg.model import codec, names
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.identity import conflicting_files
from kernelpkg.text import plain


class Withdrawn(NamedTuple):
    """Yanked sources: a recipe key, and every file that any of its targets read."""

    key: str
    files: Mapping[str, str]

    def matches(self, bundle: Bundle) -> bool:
        return bundle.key == self.key and not conflicting_files(self.files, bundle.inputs.files)


class Yank(NamedTuple):
    """Withdraws the sources of `version` for `archs`, or for every arch if that is empty."""

    version: str
    archs: tuple[Arch, ...]
    reason: str
    sources: tuple[Withdrawn, ...] = ()
    remembered: str = ""  # where it was read, if that was not a registry just now

    def __str__(self) -> str:
        scope = f" for {', '.join(map(str, self.archs))}" if self.archs else ""
        origin = f" ({self.remembered})" if self.remembered else ""
        return f"version {self.version} was yanked{scope}: {plain(self.reason, keep='')}{origin}"

    @property
    def fingerprint(self) -> bytes:
        """A value that is equal for equal yanks, and can be put in a set."""
        return codec.canonical(self.to_json())

    def covers(self, *archs: Arch | None) -> bool:
        """Return True if the yank applies to any of `archs`. Suffixes are ignored."""
        yanked = {arch.capability for arch in self.archs}
        return not yanked or any(arch and arch.capability in yanked for arch in archs)

    def names(self, bundle: Bundle) -> bool:
        return any(sources.matches(bundle) for sources in self.sources)

    def hides(self, bundle: Bundle, gpu: Arch) -> bool:
        return self.covers(bundle.target.arch, gpu) and self.names(bundle)

    def including(self, bundle: Bundle) -> "Yank":
        sources = list(self.sources)
        for position, known in enumerate(sources):
            if known.matches(bundle):
                sources[position] = known._replace(files={**known.files, **bundle.inputs.files})
                break
        else:
            sources.append(Withdrawn(bundle.key, bundle.inputs.files))
        return self._replace(sources=tuple(sources))

    def to_json(self) -> Json:
        return {
            "version": self.version,
            "archs": list(map(str, self.archs)),
            "reason": self.reason,
            "sources": [{"key": key, "files": dict(files)} for key, files in self.sources],
        }

    @staticmethod
    def from_json(document: Json) -> "Yank":
        return Yank(
            names.check_version(expect(document["version"], str)),
            tuple(map(parse_arch, codec.expect_list(document["archs"], str))),
            expect(document["reason"], str),
            tuple(
                Withdrawn(expect(item["key"], str), codec.expect_table(item["files"], str))
                for item in codec.expect_list(document["sources"], dict)
            ),
        )
