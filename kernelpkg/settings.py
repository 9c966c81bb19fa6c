"""Settings. A flag overrides the environment, which overrides `kernelpkg.toml`."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kernelpkg import log
from kernelpkg.errors import InputError
from kernelpkg.files import read_users_file
from kernelpkg.model import limits, user_toml
from kernelpkg.model.arch import Arch, Cuda, parse_archs, parse_cuda, ptx_error
from kernelpkg.setting_lists import path_of, spell_registry, split_folders, split_registries

_PREFIX = "KERNELPKG_"
_FILE_NAME = "kernelpkg.toml"
# Python reads the first as it starts. `record` and `run` set the others for their children.
_ENVIRONMENT_ONLY = ("flashinfer", "journal", "tuning_folder")


class Settings(NamedTuple):
    """A field is `KERNELPKG_FIELD` in the environment and `field` in the file."""

    cache: Path | None = None
    path: tuple[Path, ...] = ()
    registry: tuple[str, ...] = ()
    arch: tuple[Arch, ...] = ()
    cuda: Cuda | None = None
    gpu: str | None = None
    on_miss: str = "background"
    offline: bool = False
    lock: Path | None = None
    trusted_keys: tuple[str, ...] = ()
    allow_unsigned: bool = False
    tokens: tuple[str, ...] = ()
    ca_bundle: Path | None = None
    timeout: float = 20.0
    shipped_tuning: bool = False
    flashinfer: bool = False
    journal: Path | None = None
    tuning_folder: Path | None = None
    start_timeout: float = 30.0
    settle_time: float = 30.0
    flashinfer_wheel: bool = True

    def __repr__(self) -> str:
        return "Settings(...)"  # the tokens, and perhaps a registry's URL, hold secrets

    def to_environment(self) -> dict[str, str]:
        """Return variables that give another process these settings, and no settings file."""
        variables = {f"{_PREFIX}CONFIG": os.devnull}
        for field, value in self._asdict().items():
            items = value if type(value) is tuple else () if value is None else (value,)
            separator = ":" if field == "path" else ","
            spell = spell_registry if field == "registry" else str
            variables[_PREFIX + field.upper()] = separator.join(map(spell, items))
        return variables


def load_settings(environ: Mapping[str, str] = os.environ, **flags: Any) -> Settings:
    """Read the file, the environment and `flags`. A value of None or "" counts as not given."""
    if flags.get("lock") == "":  # an unset shell variable must not turn locking off
        raise InputError("--lock is empty", "name the lock file")
    values = _read_file(environ)
    for field in Settings._fields:
        variable = _PREFIX + field.upper()
        if text := environ.get(variable, "").strip():
            values[field] = _parse(field, text, variable, Path())
        if flags.get(field):
            values[field] = _parse(field, flags[field], f"--{field}", Path())
    return Settings(**values)


def config_file(environ: Mapping[str, str] = os.environ) -> Path | None:
    """Find the settings file. It names trusted keys, so the current folder is not searched."""
    if named := environ.get(f"{_PREFIX}CONFIG"):
        return Path(os.path.expanduser(named))
    user = _xdg_folder([os.environ.get("XDG_CONFIG_HOME", "")], "~/.config")
    site = _xdg_folder(os.environ.get("XDG_CONFIG_DIRS", "").split(":"), "/etc/xdg")
    paths = (folder / _FILE_NAME for folder in (user, site) if folder)
    return next(filter(os.path.isfile, paths), None)


def misspelt_variables(environ: Mapping[str, str] = os.environ) -> list[str]:
    """Return a warning for each KERNELPKG_* variable whose name is close to a setting's."""
    known = [*Settings._fields, "config"]
    return [
        f"{name} is not a setting; did you mean {_PREFIX}{close.upper()}?"
        for name in environ
        if name.startswith(_PREFIX)
        and (close := user_toml.closest(name.removeprefix(_PREFIX), known, cutoff=0.7))
        and name != _PREFIX + close.upper()
    ]


def default_cache() -> Path | None:
    return _xdg_folder([os.environ.get("XDG_CACHE_HOME", "")], "~/.cache")


def read_table(path: Path) -> user_toml.Table:
    """Return the content of a settings file."""
    data = read_users_file(path, limits.SETTINGS_BYTES)
    try:
        return user_toml.parse_toml(data, is_secret=True)
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from None


def _xdg_folder(named: Iterable[str], default: str) -> Path | None:
    """Return kernelpkg's folder in the first absolute one, or None for a user with no home.

    Every hit asks, and platformdirs would add a tenth to its time.
    """
    folder = next(filter(os.path.isabs, (*named, os.path.expanduser(default))), None)
    return Path(folder, "kernelpkg") if folder else None


def _read_file(environ: Mapping[str, str]) -> dict[str, Any]:
    if (path := config_file(environ)) is None:
        return {}
    table = read_table(path)
    try:
        if "flashinfer" in table:
            raise InputError("flashinfer cannot be set in a file", f"set {_PREFIX}FLASHINFER=1")
        user_toml.check_keys(table, {*Settings._fields, "caches"} - {*_ENVIRONMENT_ONLY})
        table.pop("caches", None)  # only `record` and `run` read it
        return {k: _parse(k, v, k, path.parent) for k, v in table.items() if v not in ("", [])}
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from None


def _parse(field: str, value: object, origin: str, base: Path) -> object:
    """Parse one setting. Errors call it `origin`, and relative paths start at `base`."""
    value = list(value) if type(value) is tuple else value

    def items(separator: str) -> list[str]:
        parts = (p for text in user_toml.texts_of(value, origin) for p in re.split(separator, text))
        return [part.strip() for part in parts if part.strip()]

    match field:
        case "cache" | "lock" | "ca_bundle" | "journal" | "tuning_folder":
            return path_of(user_toml.text_of(value, origin), base)
        case "path" | "registry":
            split = split_folders if field == "path" else split_registries
            return tuple(i for text in user_toml.texts_of(value, origin) for i in split(text, base))
        case "trusted_keys":
            return tuple(items(r"[\s,;]"))
        case "tokens":
            if not all("=" in item.strip("=") for item in items(",")):
                raise InputError(f"{origin} needs a host for each token", "write HOST=TOKEN")
            return tuple(items(","))
        case "on_miss":
            return user_toml.choice_of(value, origin, ("background", "wait", "error"))
        case "offline" | "allow_unsigned" | "flashinfer" | "flashinfer_wheel" | "shipped_tuning":
            return user_toml.boolean_of(value, origin)
        case "timeout" | "start_timeout" | "settle_time":
            return _seconds(user_toml.text_of(value, origin), origin)
        case "arch" | "cuda":
            texts = user_toml.texts_of(value, origin)
            try:
                if field == "arch" and (ptx := ptx_error(texts)):
                    log.warn_once(f"{ptx.message}; {ptx.hint}")
                return parse_archs(texts) if field == "arch" else parse_cuda(" ".join(texts))
            except InputError as error:
                raise InputError(f"{origin}: {error.message}", error.hint) from None
    return user_toml.text_of(value, origin)


def _seconds(text: str, origin: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text) or not float(text):
        raise InputError(f"{origin} cannot be {text!r}", "give a number of seconds, such as 20")
    return float(text)
