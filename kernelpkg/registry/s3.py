"""A registry in an S3 bucket. Credentials, region and endpoint come from the usual AWS settings."""

import base64
import functools
import hashlib
import io
import mimetypes
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

import urllib3

from kernelpkg.errors import HostError, InputError, RegistryError
from kernelpkg.registry import failures
from kernelpkg.registry.client import body_of, check_cas, named_cas
from kernelpkg.registry.store import (
    EMPTY_BLOB,
    Chunks,
    NotFoundError,
    Stored,
    TransientError,
    redact,
)
from kernelpkg.settings import Settings
from kernelpkg.threads import within

try:
    import boto3
    import botocore.session
    from botocore import exceptions
    from botocore.config import Config
    from botocore.utils import get_environ_proxies
except ImportError:
    raise HostError("S3 registries need boto3", "install kernelpkg's s3 extra") from None

_CREDENTIALS = "check the bucket's name, AWS_ENDPOINT_URL and the AWS credentials"
# AWS's own clients retry these codes, whatever the status. The first comes with a 400.
_PASSING = ("RequestTimeout", "SlowDown", "Throttling", "PriorRequestNotComplete")
_NO_ANSWER = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
    TimeoutError,
)


class _ConflictError(TransientError):
    """A write's condition does not hold, or another write to that key is in progress."""


class S3Store:
    remote = True

    def __init__(self, url: str, settings: Settings) -> None:
        self.url = redact(url)
        self._bucket, _, prefix = self.url.partition("://")[2].partition("/")
        if not self._bucket or self.url != url.rstrip("/"):
            raise InputError(f"{self.url} is not of the form s3://BUCKET/PREFIX", _CREDENTIALS)
        self._prefix = prefix and f"{prefix}/"
        self._settings = settings
        self._login = _CREDENTIALS

    def read(self, path: str, start: int = 0) -> Chunks:
        extra = {"Range": f"bytes={start}-"} if start else {}
        with self._translated(path):
            body = self._ask(self._s3.get_object, path, **extra)["Body"]
            # The body's own reads wait for a full chunk, which would hide a slow drip.
            with closing(body._raw_stream) as response:
                response.enforce_content_length = True
                yield from body_of(response, start)

    def check_writable(self) -> None:
        """Write an empty blob, since S3 has no dry run."""
        self._put(EMPTY_BLOB, io.BytesIO())

    def put(self, files: Mapping[str, Path]) -> None:
        for path, source in files.items():
            with source.open("rb") as body:
                self._put(path, body)

    def revision(self, path: str) -> str | None:
        try:
            with self._translated(path):
                return str(self._ask(self._s3.head_object, path)["ETag"])
        except NotFoundError:
            return None

    def swap(self, path: str, data: bytes, revision: str | None) -> bool:
        condition = {"IfMatch": revision} if revision else {"IfNoneMatch": "*"}
        kind = mimetypes.guess_type(path)[0]
        try:
            self._put(
                path, io.BytesIO(data), **condition, ContentType=kind, CacheControl="no-cache"
            )
        except (_ConflictError, NotFoundError):  # If-Match gets a 404 once the file is deleted
            return False
        return True

    def now(self) -> float:
        headers = self._list("index", MaxKeys=1)["ResponseMetadata"]["HTTPHeaders"]
        return parsedate_to_datetime(headers["date"]).timestamp()

    def walk(self, folder: str) -> list[Stored]:
        pages = [self._list(folder)]
        while pages[-1].get("IsTruncated"):
            pages.append(self._list(folder, ContinuationToken=pages[-1]["NextContinuationToken"]))
        return [
            Stored(item["Key"].removeprefix(self._prefix), item["Size"], _written(item))
            for page in pages
            for item in page.get("Contents", ())
        ]

    def delete(self, path: str, cutoff: float) -> bool:
        """Check the date just before deleting: only a directory bucket can do both at once."""
        with suppress(NotFoundError), self._translated(path):
            if _written(self._ask(self._s3.head_object, path)) > cutoff:
                return False
            self._ask(self._s3.delete_object, path)
        return True

    def _list(self, folder: str, **extra: object) -> Any:
        with self._translated(f"{folder}/"):
            where = {"Bucket": self._bucket, "Prefix": f"{self._prefix}{folder}/"}
            call = functools.partial(self._s3.list_objects_v2, **where, **extra)
            return within(self._settings.timeout, call)

    def _put(self, path: str, body: io.BytesIO | io.BufferedReader, **extra: object) -> None:
        """Upload a file with Content-MD5, which Object Lock needs and directory buckets refuse."""
        if not self._bucket.endswith("--x-s3"):
            md5 = hashlib.file_digest(body, lambda: hashlib.md5(usedforsecurity=False))
            extra["ContentMD5"] = base64.b64encode(md5.digest()).decode()
            body.seek(0)
        with self._translated(path):
            self._s3.put_object(Bucket=self._bucket, Key=self._prefix + path, Body=body, **extra)

    def _ask(self, operation: Any, path: str, **extra: str) -> Any:
        """Return an answer's headers in time. DNS and slow headers escape a socket's time-out."""
        call = functools.partial(operation, Bucket=self._bucket, Key=self._prefix + path, **extra)
        return within(self._settings.timeout, call)

    @functools.cached_property
    def _s3(self) -> Any:
        """Make the client on first use, because finding credentials can open a socket."""
        settings, core = self._settings, botocore.session.get_session()
        is_anonymous = core.get_credentials() is None
        if is_anonymous:
            self._login = "no AWS credentials were found, so only a public bucket can be read"
        config = Config(
            signature_version=botocore.UNSIGNED if is_anonymous else None,
            connect_timeout=settings.timeout,
            read_timeout=settings.timeout,
            retries={"total_max_attempts": 1},  # the caller retries, as for every other kind
            max_pool_connections=32,
            # Otherwise an upload is sent in chunks with a trailer, which many other stores refuse.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        aws_cas = None if settings.ca_bundle else core.get_config_variable("ca_bundle")
        cas = aws_cas or named_cas(settings)
        # boto3 alone ignores AWS_REGION, which the other SDKs read.
        region = os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION")
        client = boto3.session.Session(botocore_session=core).client(
            "s3",
            config=config,
            verify=cas or ssl.get_default_verify_paths().cafile,  # by default, only certifi's
            region_name=region or None,
        )
        check_cas(client.meta.endpoint_url, cas)
        return client

    @contextmanager
    def _translated(self, path: str) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise _refusal(error.response, path, self._login) from None
        except _NO_ANSWER as error:
            raise self._no_answer(error) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            # This one quotes the URL, perhaps with a password that is not encoded.
            is_url = "://" in str(error) or "endpoint" in str(error).lower()
            reason = f"boto3 refuses a URL: {type(error).__name__}" if is_url else str(error)
            raise RegistryError(reason, _CREDENTIALS) from None

    def _no_answer(self, error: Exception) -> RegistryError:
        # With no client, it was a source of credentials that did not answer.
        url = self._s3.meta.endpoint_url if "_s3" in vars(self) else "https://sts.amazonaws.com"
        if failures.is_socks(failures.proxy_for(url)):
            what = "cannot reach S3, whose client cannot use the SOCKS proxy"
            return failures.no_answer(error, what, None, "set HTTPS_PROXY to an HTTP proxy")
        proxies = {k: v for k, v in get_environ_proxies(url).items() if k != "all"}
        proxy = failures.proxy_for(url, proxies)
        return failures.no_answer(error, "cannot reach S3", proxy, _CREDENTIALS)


def _written(item: Mapping[str, Any]) -> int:
    """Return an object's date in whole seconds, which is all that a header holds."""
    return int(item["LastModified"].timestamp())


def _refusal(response: Mapping[str, Any], path: str, login: str) -> RegistryError:
    code, details = response.get("Error", {}).get("Code"), response.get("ResponseMetadata", {})
    status, message = details.get("HTTPStatusCode", 0), f"S3 answers {code} for {path}"
    if code in ("NoSuchKey", "404"):
        return NotFoundError(message)
    if status in (409, 412):
        return _ConflictError(message, "try again")
    if status == 501:
        return RegistryError(message, "publishing needs a store with conditional writes (If-Match)")
    if status == 404:
        return RegistryError(message, _CREDENTIALS)
    status = 503 if code in _PASSING else status
    return failures.refusal(status, details.get("HTTPHeaders", {}), message, login)
