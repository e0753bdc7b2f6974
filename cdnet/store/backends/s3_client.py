"""Making a request to S3: the client, its credentials, and what each failure means.

botocore is slow to import, so it is imported at the first request.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from cdnet.parallel import REQUESTS
from cdnet.store.backends.failures import READING_VERBS, BucketError, WriteDenied, read_with_any_client, retrying
from cdnet.store.backends.remote import bucket_and_key

T = TypeVar("T")

_CONNECT_SECONDS = 10
_PASSING_STATUSES = (408, 409, 429, 500, 502, 503, 504)
"""409 is the answer to a write that met another write of the same name."""
_PASSING_CODES = ("BadDigest", "IncompleteBody", "RequestTimeout", "XAmzContentSHA256Mismatch")
_BAD_CREDENTIAL_CODES = ("ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch")
_GIVE_CREDENTIALS = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. "
    "For a server outside AWS, set AWS_ENDPOINT_URL too."
)

_making_client = threading.Lock()


class _Denied(Exception):
    """The credentials were not accepted, or they do not allow the request."""

    def __init__(self, detail: str, are_valid: bool) -> None:
        super().__init__(detail)
        self.are_valid = are_valid


def request(verb: str, uri: str, call: Callable[[Any], T]) -> T:
    """Passes a client to `call`, and retries the whole call. A lasting failure is refused with its cause."""
    is_reading = verb in READING_VERBS
    failed = f"Cannot {verb} {uri}"

    def call_with(client: Any) -> T:
        try:
            return call(client)
        except Exception as error:
            raise _translated(error, failed, uri, client) from None

    def try_once() -> T:
        if is_reading:
            return read_with_any_client(uri, call_with, default_client, anonymous_client, (_Denied,))
        return call_with(default_client())

    try:
        return retrying(verb, uri, try_once)
    except _Denied as denial:
        if not denial.are_valid:
            raise BucketError(f"{failed}: the credentials are not valid. {_GIVE_CREDENTIALS} ({denial})") from None
        refusal = BucketError if is_reading else WriteDenied
        if default_client() is anonymous_client():
            raise refusal(f"{failed} without credentials. {_GIVE_CREDENTIALS} ({denial})") from None
        rights = "s3:GetObject and s3:ListBucket" if is_reading else "s3:PutObject and s3:DeleteObject"
        raise refusal(f"{failed}: you need {rights} on the bucket. ({denial})") from None


def status_of(error: Any) -> int | None:
    """Returns the HTTP status of a `ClientError`."""
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")


def code_of(error: Any) -> str | None:
    """Returns the service's name for a `ClientError`, such as NoSuchKey."""
    return error.response.get("Error", {}).get("Code")


def _translated(error: Exception, failed: str, uri: str, client: Any) -> Exception:
    """Returns a `ConnectionError` for a passing failure, and a refusal for a lasting one."""
    import urllib3
    from botocore import exceptions, parsers

    server = client.meta.endpoint_url
    broken_connections = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
    if isinstance(error, (*broken_connections, urllib3.exceptions.HTTPError)):
        return ConnectionError(str(error))
    if isinstance(error, parsers.ResponseParserError):
        return BucketError(f"{failed}: {server} does not answer as an S3 server does. Check AWS_ENDPOINT_URL.")
    if isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError | exceptions.CredentialRetrievalError):
        return _Denied(str(error), are_valid=False)
    if isinstance(error, exceptions.BotoCoreError):
        return BucketError(f"{failed}: {error}")
    if not isinstance(error, exceptions.ClientError):
        return error

    status, code = status_of(error), code_of(error)
    detail = f"{server} answered {status} {code}: {error.response.get('Error', {}).get('Message')}"
    # botocore does not notice that a download's error message was cut short, and gives the status in place of its code.
    was_cut = error.operation_name == "GetObject" and code == str(status)
    if was_cut or status in _PASSING_STATUSES or code in _PASSING_CODES:
        return ConnectionError(detail)
    if code == "NoSuchBucket":
        bucket, _ = bucket_and_key(uri)
        return BucketError(f"{failed}: there is no bucket named {bucket} at {server}.")
    if status == 401 or code in _BAD_CREDENTIAL_CODES:
        return _Denied(detail, are_valid=False)
    if status == 403 and code not in ("InvalidObjectState", "RequestTimeTooSkewed"):  # No right would cure these.
        return _Denied(detail, are_valid=True)
    return BucketError(f"{failed}: {detail}")


def default_client() -> Any:
    """Returns the client with the credentials that the AWS tools would use or, if there are none, the anonymous one."""
    with _making_client:
        return _client(signed=True) or _client(signed=False)


def anonymous_client() -> Any:
    with _making_client:
        return _client(signed=False)


@cache
def _client(signed: bool) -> Any:
    """Returns None if there are no credentials to sign with."""
    from botocore import UNSIGNED, exceptions
    from botocore.config import Config
    from botocore.session import Session

    config = Config(
        signature_version="s3v4" if signed else UNSIGNED,
        connect_timeout=_CONNECT_SECONDS,
        max_pool_connections=4 * REQUESTS,
        retries={"total_max_attempts": 1},  # Its own retries do not cover reading a body.
        # cdnet does the checking. botocore's checksums come in an encoding that not every server understands.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        session = Session()
        # The last place searched is EC2's metadata server. botocore asks it twice at most, and waits a second for each.
        if signed and session.get_credentials() is None:
            return None
        # botocore itself reads only AWS_DEFAULT_REGION.
        return session.create_client("s3", region_name=os.environ.get("AWS_REGION") or None, config=config)
    except (exceptions.BotoCoreError, ValueError) as error:
        raise BucketError(f"The AWS settings cannot be used. Check the AWS_ variables and ~/.aws. ({error})") from None
