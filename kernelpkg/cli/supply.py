"""Making modules ready: from the cache, else from a registry, else by building them."""

import functools
from collections.abc import Sequence
from pathlib import Path

from kernelpkg import log
from kernelpkg.cache.install import damage_of
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import RELOCK, Lookup, look_up
from kernelpkg.cache.scratch import discard
from kernelpkg.cli.outcome import Outcome
from kernelpkg.cli.progress import Track, transfers
from kernelpkg.errors import BuildError, KernelpkgError, MissError, RegistryError
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.resolve import rank
from kernelpkg.model.sizes import format_size
from kernelpkg.model.yank import Yank
from kernelpkg.registry.download import Answer, Downloader, Offer
from kernelpkg.registry.trust import TrustError
from kernelpkg.settings import Settings
from kernelpkg.sources.find import read_pins
from kernelpkg.threads import in_parallel

_MODULES_AT_ONCE = 8


class Supply:
    """`download` and `build` each take outcomes, and return them a step further on."""

    def __init__(self, settings: Settings, dry_run: bool = False) -> None:
        self._settings = settings
        self._dry_run = dry_run
        self._cache = Cache(settings)
        self._pins = read_pins(settings.lock)
        self._downloader = Downloader(self._cache, settings, self._pins, remember=not dry_run)

    def download(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        def attempt(outcome: Outcome) -> Outcome:
            try:
                return self._download(outcome, [other.host.arch for other in outcomes], track)
            except KernelpkgError as error:
                return outcome._replace(error=error)

        with transfers() as track:
            return in_parallel(attempt, outcomes, _MODULES_AT_ONCE)

    def build(self, outcomes: Sequence[Outcome], retry_failed: bool = True) -> list[Outcome]:
        """Compile what is still missing, where that is allowed."""
        results = list(outcomes)
        wants = {
            position: (outcome.wanted.sources, outcome.host)
            for position, outcome in enumerate(outcomes)
            if outcome.wanted.sources and outcome.bundle is None and self._may_build(outcome)
        }
        for position in wants:
            outcome = results[position]
            if isinstance(outcome.error, RegistryError):
                log.warn(f"building {outcome.wanted.name}, because {outcome.error.message}")
            if not isinstance(outcome.error, TrustError):  # a refused registry is never excused
                results[position] = outcome._replace(origin="build", error=None)
        if wants and not self._dry_run:
            from build_farm.local import build_for_hosts  # a download needs no compiler

            built = build_for_hosts(
                list(wants.values()), self._cache, self._settings, retry_failed=retry_failed
            )
            for position, result in zip(wants, built, strict=True):
                failure = result if isinstance(result, KernelpkgError) else None
                if failure and self._downloader.registries:
                    failure = _with_download_failure(failure, outcomes[position].error)
                results[position] = self._verified(results[position], failure)
        return results

    def _download(self, outcome: Outcome, gpus: list[Arch], track: Track) -> Outcome:
        found = self._look_up(outcome)
        if found.entry and self._pins is not None:
            return outcome.having(found.entry, "cache")  # a locked deployment needs no network
        self._clear_damage(found)

        answers: list[Answer] = []
        for answer in self._downloader.ask(outcome.wanted, outcome.host):
            try:
                if answer.offer:
                    outcome = self._take(outcome, answer.offer, found, gpus, track)
                    break
                answers.append(answer)
            except RegistryError as error:
                answers.append(answer._replace(error=error))
        else:
            if found.entry:
                found = self._look_up(outcome)  # an index may have brought a yank
            errors = [answer.error for answer in answers if answer.error]
            refusal = next((error for error in errors if isinstance(error, TrustError)), None)
            if found.entry is None:
                return outcome._replace(error=refusal or self._miss(outcome, found, answers))
            outcome = outcome.having(found.entry, "cache")._replace(error=refusal)
        for answer in answers:
            if answer.error and answer.error is not outcome.error:
                log.warn_once(answer.error.message)
        return outcome

    def _take(
        self, outcome: Outcome, offer: Offer, found: Lookup, gpus: list[Arch], track: Track
    ) -> Outcome:
        bundle = offer.bundle
        if found.entry and self._is_as_good(found.entry.bundle, bundle, outcome):
            self._downloader.note_labels(offer, outcome.host)
            return outcome.having(found.entry, "cache")
        parts = bundle.parts_for(gpus)
        size = offer.size(parts)
        label = f"{bundle.name} {bundle.target} from {offer.registry.url}"
        if self._dry_run:
            log.info(f"would download {label} ({format_size(size)})")
            return outcome._replace(origin="registry", bundle=bundle, downloaded=size)
        entry, fetched = self._downloader.fetch(offer, parts, track(label, size))
        self._downloader.note_labels(offer, outcome.host)
        outcome = outcome.having(entry, "registry" if fetched else "cache")
        return outcome._replace(downloaded=size if fetched else 0)

    def _is_as_good(self, cached: Bundle, offered: Bundle, outcome: Outcome) -> bool:
        """With sources, any build of them will do. A label means the registry's very bundle."""
        if outcome.wanted.sources is None:
            return cached.digest == offered.digest
        yanks = self._downloader.yanks(cached.name)
        is_yanked = any(yank.hides(cached, outcome.host.arch) for yank in yanks)
        return rank(cached.target) <= rank(offered.target) and not is_yanked

    def _miss(self, outcome: Outcome, found: Lookup, answers: list[Answer]) -> KernelpkgError:
        reasons = [f"cache: {found.reason}"] if found.trace else []
        reasons += (answer.reason for answer in answers)
        if self._pins is None and (yank := self._yank_of(outcome)):
            return MissError(str(yank), "use other sources, or a lock file, which overrides a yank")
        if errors := [answer.error for answer in answers if answer.error]:
            return RegistryError("; ".join(reasons), errors[0].hint)
        if not answers:
            reasons = [found.reason, "no registry is set"]
        if self._pins is not None and answers:
            hint = f"nothing is built under a lock file: {RELOCK}"
        elif outcome.wanted.sources and self._pins is None:
            hint = "`kernelpkg prewarm` builds it here; --registry names a registry that has it"
        else:
            hint = (
                "--registry names a registry that has it; `kernelpkg list --registry R` lists one"
            )
        return MissError("; ".join(reasons), hint)

    def _may_build(self, outcome: Outcome) -> bool:
        if self._pins is not None or not isinstance(outcome.error, MissError | RegistryError):
            return False
        return self._yank_of(outcome) is None

    def _yank_of(self, outcome: Outcome) -> Yank | None:
        """A yank of these very sources: building them would bring back the same bug."""
        if sources := outcome.wanted.sources:
            for yank in self._downloader.yanks(outcome.wanted.name):
                withdrawn = (item.files for item in yank.sources if item.key == sources.key)
                if yank.covers(outcome.host.arch) and not all(
                    map(sources.changed_files, withdrawn)
                ):
                    return yank
        return None

    def _verified(self, outcome: Outcome, failure: KernelpkgError | None) -> Outcome:
        if failure is None:
            found = self._look_up(outcome)
            if found.entry:
                return outcome.having(found.entry, "build")
            failure = MissError(
                f"it was built, but cannot be used here: {found.reason}",
                "`kernelpkg explain` shows why",
            )
        return outcome._replace(origin=None, error=failure)

    def _look_up(self, outcome: Outcome) -> Lookup:
        yanks = functools.partial(self._downloader.yanks, outcome.wanted.name)
        return look_up(self._cache, outcome.wanted, outcome.host, self._pins, yanks)

    def _clear_damage(self, found: Lookup) -> None:
        for verdict in found.trace:
            path = Path(verdict.candidate.where)
            if (verdict.reason or "").startswith("damaged") and not self._dry_run:
                log.warn(f"{path} is {verdict.reason}")
                if path.is_relative_to(self._cache.writable / "bundles") and damage_of(path):
                    discard(self._cache.writable, path)


def _with_download_failure(
    build: KernelpkgError, download: KernelpkgError | None
) -> KernelpkgError:
    """Often the download is what was meant to work, so its reason must not be lost."""
    if download is None:
        return build
    hint = (
        f"{download.hint}; or {build.hint}" if isinstance(download, RegistryError) else build.hint
    )
    return BuildError(f"{build.message}\nnor was it downloaded: {download.message}", hint)
