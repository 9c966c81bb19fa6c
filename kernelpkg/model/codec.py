"""Read and write kernelpkg's JSON documents."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from kernelpkg.errors import FormatError, InputError
from kernelpkg.model import limits
from kernelpkg.model.arch import parse_arch, parse_cuda
from kernelpkg.model.host import Target

T = TypeVar("T")
Json = dict[str, Any]

FORMAT = 1


class UnknownFormatError(FormatError):
    """The document is intact, but a later release wrote it."""


def canonical(document: object) -> bytes:
    """Encode a document in the one form that is hashed and signed."""
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of(document: object) -> str:
    return sha256(canonical(document))


def encode(document: Json) -> bytes:
    """Encode a document, adding the format's version."""
    return canonical({"format": FORMAT, **document})


def decode(
    data: bytes,
    what: str,
    read: Callable[[Json], T],
    limit: int = limits.INDEX_BYTES,
    parse: Callable[[bytes], Any] = json.loads,
) -> T:
    """Parse `data` and return `read(document)`. Any fault in it raises FormatError."""
    if len(data) > limit:
        raise FormatError(f"{what} is larger than the limit of {limit // limits.MIB} MiB")
    try:
        document = expect(parse(data), dict)
        if expect(document["format"], int) != FORMAT:
            raise UnknownFormatError(
                f"{what} has format {document['format']}, and this release reads format {FORMAT}",
                "upgrade kernelpkg",
            )
        return read(document)
    except KeyError as error:
        raise FormatError(f"{what} is malformed: it has no {error}") from None
    except InputError as error:
        raise FormatError(f"{what} is malformed: {error.message}") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is malformed: {error}") from None


def expect(value: object, kind: type[T]) -> T:
    """Return `value` if its type is exactly `kind`. Else raise ValueError, for `decode`."""
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def expect_size(value: object) -> int:
    if not 0 <= (size := expect(value, int)) <= limits.BUNDLE_BYTES:
        raise ValueError(f"a size is outside the limit of {limits.BUNDLE_BYTES >> 30} GiB")
    return size


def expect_list(value: object, kind: type[T]) -> tuple[T, ...]:
    if not set(map(type, items := expect(value, list))) <= {kind}:
        raise ValueError(f"expected a list of {kind.__name__}")
    return tuple(items)


def expect_table(value: object, kind: type[T]) -> dict[str, T]:
    if not set(map(type, (table := expect(value, dict)).values())) <= {kind}:
        raise ValueError(f"expected a table of {kind.__name__}")
    return table


def optional(document: Json, key: str, parse: Callable[[str], T]) -> T | None:
    return None if document.get(key) is None else parse(expect(document[key], str))


def without_empty(document: Json) -> Json:
    """Drop the empty fields, so that a field added later changes no existing digest."""
    return {key: value for key, value in document.items() if value}


def target_to_json(target: Target) -> Json:
    return {key: str(value) for key, value in target._asdict().items() if value}


def target_from_json(document: Json) -> Target:
    return Target(optional(document, "arch", parse_arch), optional(document, "cuda", parse_cuda))
