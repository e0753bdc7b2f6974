"""The clients of Google Cloud Storage, and the choice between the caller's credentials and none."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from cdnet.parallel import REQUESTS

T = TypeVar("T")

_public_buckets: set[str] = set()
"""Those that refused the caller's credentials, and then answered without them."""


@cache
def default_client() -> Any:
    """The client with Application Default Credentials or, if there are none, the anonymous one."""
    from google.auth.exceptions import DefaultCredentialsError
    from google.cloud import storage

    # Else the client asks for each bucket's own metadata, which the object roles may not read.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    try:
        return _with_large_pool(storage.Client(project=None))
    except DefaultCredentialsError:
        return anonymous_client()


@cache
def anonymous_client() -> Any:
    from google.cloud import storage

    client = storage.Client.create_anonymous_client()
    client._http._refresh_status_codes = ()  # else a 401 is reported as a failure to refresh credentials
    return _with_large_pool(client)


def read_with_any_client(bucket: str, read: Callable[[Any], T]) -> T:
    """Calls `read` with the default client and, if the bucket refuses that, with the anonymous one.

    A public bucket can refuse credentials: without uniform access, it answers Workload Identity with 412.
    If both clients are refused, the error is the default client's, since that is the one to put right.
    """
    from google.api_core import exceptions
    from google.auth.exceptions import RefreshError

    refusals = (exceptions.Unauthorized, exceptions.Forbidden, exceptions.PreconditionFailed, RefreshError)
    if bucket in _public_buckets:
        try:
            return read(anonymous_client())
        except refusals:
            _public_buckets.discard(bucket)  # only some of its objects are public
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


def _with_large_pool(client: Any) -> Any:
    from requests.adapters import HTTPAdapter

    for scheme in ("https://", "http://"):
        client._http.mount(scheme, HTTPAdapter(pool_maxsize=4 * REQUESTS))
    return client
