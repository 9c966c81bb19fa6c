"""Decide which failures of a request may pass. Every remote store uses these rules."""

import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import suppress

import requests
import urllib3

from kernelpkg.errors import RegistryError
from kernelpkg.registry.store import ForbiddenError, TransientError, redact, split_url

UNREACHABLE = "check the registry's URL, the network and any proxy"

_LASTING_SERVER_ERRORS = (501, 505)  # not implemented, and an unsupported version of HTTP
_SOCKS = "write it as socks5h://HOST:PORT, and `pip install PySocks socksio`; or use an HTTP proxy"


def refusal(status: int, headers: Mapping[str, str], message: str, login: str) -> RegistryError:
    """Return the error for an HTTP status. `login` says where this store's credentials go."""
    wait = _seconds_to_wait({name.lower(): value for name, value in headers.items()})
    is_busy = status in (408, 429) or (status >= 500 and status not in _LASTING_SERVER_ERRORS)
    if is_busy or wait:
        error = TransientError(message, "try again later")
        if wait:
            error = TransientError(
                f"{message}, and it asks for a wait of {wait:.0f} s",
                "try again then, or raise KERNELPKG_TIMEOUT to wait that long",
            )
        error.retry_after = wait
        return error
    if status == 403:
        return ForbiddenError(message, login)
    hints = {401: login, 407: "put the proxy's user and password in its URL"}
    return RegistryError(message, hints.get(status, UNREACHABLE))


def no_answer(error: BaseException, what: str, proxy: str | None, hint: str) -> RegistryError:
    """Return the error for a request that got no whole answer. Its message starts with `what`.

    Of the libraries' own messages only the system's is used: the others quote URLs, with any
    password in them.
    """
    causes = list(_causes(error))
    if any(isinstance(c, ImportError | ValueError) and "socks" in str(c).lower() for c in causes):
        return RegistryError(f"{what}: the SOCKS proxy cannot be used", _SOCKS)
    if proxy:
        if not split_url(proxy):
            message = f"{what}: the proxy's URL is malformed"
            return RegistryError(message, "check its host, and percent-encode any password")
        what += f" through the {'SOCKS ' * is_socks(proxy)}proxy {redact(proxy)}"
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            message = f"{what}: TLS failed: {cause.verify_message}"
            return RegistryError(message, "for a private CA, set KERNELPKG_CA_BUNDLE")
    return TransientError(f"{what}: {_describe(causes[-1])}", hint)


def proxy_for(url: str, proxies: dict[str, str] | None = None) -> str | None:
    """Return the URL of the proxy that a request for `url` takes: by default, the environment's."""
    if proxies is None:
        proxies = requests.utils.get_environ_proxies(url)
    proxy = requests.utils.select_proxy(url, proxies)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def is_socks(proxy: str | None) -> bool:
    return (proxy or "").lower().startswith("socks")


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    """Return the wait that Retry-After asks for, or else the time until a spent quota is renewed.

    The Hub sends `RateLimit: "api";r=REMAINING;t=SECONDS` with every answer, after an IETF draft.
    """
    with suppress(KeyError, ValueError, OverflowError, urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(headers["retry-after"])
    quotas = (
        dict(re.findall(r";\s*([rt])=([0-9]{1,9})", quota))
        for quota in headers.get("ratelimit", "").split(",")
    )
    return max((int(quota.get("t", 0)) for quota in quotas if quota.get("r") == "0"), default=0)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that led to it, as far as the first that the system raised."""
    while error:
        yield error
        if isinstance(error, OSError) and error.errno:
            return
        error = error.__cause__ or error.__context__


def _describe(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time (KERNELPKG_TIMEOUT)"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.strerror or error}"
    if isinstance(error, OSError) and not isinstance(error, requests.RequestException):
        return error.strerror or str(error)
    return type(error).__name__
