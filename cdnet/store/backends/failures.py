"""The errors of a bucket, and the two ways in which a failed request is tried again, whatever the service."""

import random
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from cdnet.errors import ReadOnly, Refusal

T = TypeVar("T")

READING_VERBS = ("read", "list")
_TRIES = 12
_TRIES_BEFORE_WARNING = 7
_FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 60

_public_buckets: set[str] = set()
"""The buckets that refused the caller's credentials, and then answered without them."""


class BucketError(Refusal):
    """The service refused a request, or went on failing."""


class WriteDenied(BucketError, ReadOnly):
    """The credentials may not write to the bucket."""


class ObjectGone(BucketError):
    """An object was deleted or replaced after it was looked up."""


def gone(uri: str) -> ObjectGone:
    return ObjectGone(f"{uri} was deleted or replaced while it was being read. Run again.")


def retrying(verb: str, uri: str, call: Callable[[], T]) -> T:
    """Calls `call` again while it raises `ConnectionError`, with growing waits. A lasting failure is refused."""
    tries = 0
    while True:
        try:
            return call()
        except ConnectionError as error:
            tries += 1
            if tries == _TRIES:
                raise BucketError(f"Cannot {verb} {uri}, after {_TRIES} tries: {error}") from error
        if tries == _TRIES_BEFORE_WARNING:
            warnings.warn(f"Requests to {_bucket_of(uri)} are failing. Still trying.", stacklevel=1)
        longest_wait = min(_FIRST_WAIT_SECONDS * 2 ** (tries - 1), _LONGEST_WAIT_SECONDS)
        time.sleep(random.SystemRandom().uniform(0, longest_wait))  # This leaves the seeded generator alone.


def read_with_any_client(
    uri: str,
    read: Callable[[Any], T],
    default_client: Callable[[], Any],
    anonymous_client: Callable[[], Any],
    refusals: tuple[type[Exception], ...],
) -> T:
    """Calls `read` with the default client and, if that meets one of the `refusals`, with the anonymous one.

    A public bucket can refuse credentials, such as a login that has expired.
    If both clients are refused, the default client's error is raised, since that is the one to put right.
    """
    bucket = _bucket_of(uri)
    if bucket in _public_buckets:
        try:
            return read(anonymous_client())
        except refusals:
            _public_buckets.discard(bucket)  # Only some of its objects are public.
    try:
        return read(default_client())
    except refusals as refusal:
        if default_client() is anonymous_client():
            raise
        try:
            answer = read(anonymous_client())
        except refusals:
            raise refusal from None
    _public_buckets.add(bucket)
    return answer


def _bucket_of(uri: str) -> str:
    """Returns SCHEME://BUCKET."""
    return "/".join(uri.split("/")[:3])
