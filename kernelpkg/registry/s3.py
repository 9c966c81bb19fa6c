"""A registry in an S3 bucket. Credentials, region and endpoint come from the usual AWS settings."""

import functools
import mimetypes
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from kernelpkg.errors import HostError, InputError, RegistryError
from kernelpkg.registry.store import Chunks, NotFoundError, TransientError, redact
from kernelpkg.settings import Settings

try:
    import boto3
    from botocore import exceptions
    from botocore.config import Config
except ImportError:
    raise HostError("S3 registries need boto3", "install kernelpkg's s3 extra") from None

_CHUNK = 64 << 10  # small, because the speed is checked only between chunks
_CREDENTIALS = "check the bucket's name, AWS_ENDPOINT_URL and the AWS credentials"


class _ConflictError(RegistryError):
    pass


class S3Store:
    remote = True

    def __init__(self, url: str, settings: Settings) -> None:
        self.url = redact(url)
        self._bucket, _, prefix = self.url.partition("://")[2].partition("/")
        if not self._bucket or self.url != url.rstrip("/"):
            raise InputError(f"{self.url} is not of the form s3://BUCKET/PREFIX", _CREDENTIALS)
        self._prefix = prefix and f"{prefix}/"
        self._settings = settings

    def read(self, path: str, start: int = 0) -> Chunks:
        with _translated(path):
            extra = {"Range": f"bytes={start}-"} if start else {}
            with closing(self._s3.get_object(**self._at(path), **extra)["Body"]) as body:
                yield from body.iter_chunks(_CHUNK)

    def put(self, files: Mapping[str, Path]) -> None:
        for path, source in files.items():
            with _translated(path), source.open("rb") as body:
                self._s3.put_object(**self._at(path), Body=body)

    def revision(self, path: str) -> str | None:
        try:
            with _translated(path):
                return str(self._s3.head_object(**self._at(path))["ETag"])
        except NotFoundError:
            return None

    def swap(self, path: str, data: bytes, revision: str | None) -> bool:
        condition = {"IfMatch": revision} if revision else {"IfNoneMatch": "*"}
        try:
            with _translated(path):
                self._s3.put_object(
                    **self._at(path),
                    **condition,
                    Body=data,
                    ContentType=mimetypes.guess_type(path)[0],
                    CacheControl="no-cache",
                )
        except _ConflictError:
            return False
        return True

    def _at(self, path: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + path}

    @functools.cached_property
    def _s3(self) -> Any:
        """Make the client on first use, because finding credentials can open a socket."""
        settings = self._settings
        config = Config(
            connect_timeout=settings.timeout,
            read_timeout=settings.timeout,
            retries={"total_max_attempts": 1},  # the caller retries, as for every other kind
            max_pool_connections=32,
        )
        verify = settings.ca_bundle and str(settings.ca_bundle)
        return boto3.session.Session().client("s3", config=config, verify=verify)


@contextmanager
def _translated(path: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        message = f"S3 answers {code} for {path}"
        if code in ("NoSuchKey", "404"):
            raise NotFoundError(message) from None
        if status in (409, 412):
            raise _ConflictError(message) from None
        if status == 429 or status >= 500:
            raise TransientError(message, "try again later") from None
        raise RegistryError(message, _CREDENTIALS) from None
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
    ) as error:
        raise TransientError(f"cannot reach S3: {type(error).__name__}", _CREDENTIALS) from None
    except (exceptions.BotoCoreError, ValueError) as error:
        raise RegistryError(str(error), _CREDENTIALS) from None
