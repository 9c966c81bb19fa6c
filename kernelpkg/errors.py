"""The errors that kernelpkg raises."""

from kernelpkg.text import plain, without_credentials


class KernelpkgError(Exception):
    """The base of all of kernelpkg's errors. `message` is the cause, and `hint` the remedy.

    Neither holds a URL's password, even where it quotes what the user typed.
    """

    def __init__(self, message: str, hint: str = "") -> None:
        message, hint = without_credentials(message), without_credentials(hint)
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return plain(f"{self.message}\nhint: {self.hint}" if self.hint else self.message)


class InputError(KernelpkgError, ValueError):
    """Something that a person typed is wrong: a module, an arch, a manifest or a setting."""


class FormatError(KernelpkgError):
    """A file that a program wrote is damaged, too large or of an unknown format."""


class HostError(KernelpkgError):
    """This machine lacks something: a GPU, a package, disk space or a writable folder."""


class RegistryError(KernelpkgError):
    """A registry is unreachable, is not trusted, or refuses a change."""

    registry = ""  # the URL, once the message names it


class BuildError(KernelpkgError):
    """A module could not be compiled."""


class MissError(KernelpkgError):
    """A module was needed and is not ready."""


class LaunchError(KernelpkgError):
    """A bundle could not be loaded, or a kernel could not be launched as asked."""
