"""The back ends of `Storage`, chosen by a URI's scheme. A URI without a scheme is a local path.

To add a service, subclass `RemoteStorage` in a new module here, and add its scheme to `REMOTE`.
"""

import re

from cdnet.errors import Refusal
from cdnet.store.backends.folder import FolderStorage
from cdnet.store.backends.gcs import GcsStorage
from cdnet.store.backends.remote import RemoteStorage
from cdnet.store.backends.s3 import S3Storage
from cdnet.store.storage import Storage

REMOTE: dict[str, type[RemoteStorage]] = {
    "gs": GcsStorage,
    "s3": S3Storage,
}

PREFIXES = tuple(f"{scheme}://" for scheme in REMOTE)
"""How a remote URI may start."""

# An unknown service, or a known one with a slash missing, must not be taken for a local folder.
_LOOKS_REMOTE = re.compile(rf"\w+://|({'|'.join(REMOTE)}):/", re.IGNORECASE)


def is_bucket(uri: str) -> bool:
    """Returns whether the URI is remote. Refuses one that is neither remote nor a local path."""
    if uri.startswith(PREFIXES):
        return True
    if _LOOKS_REMOTE.match(uri):
        forms = " or ".join(f"{prefix}BUCKET/PATH" for prefix in PREFIXES)
        raise Refusal(f"cdnet cannot open {uri}. Give a local path, {forms}. Other services are not supported.")
    return False


def storage_at(uri: str) -> Storage:
    """Returns the storage whose root is an absolute URI, which may name a file. No request is made."""
    return bucket_at(uri) if is_bucket(uri) else FolderStorage(uri)


def bucket_at(uri: str) -> RemoteStorage:
    """Does the same as `storage_at`, for a URI that is known to be remote."""
    scheme = uri.partition("://")[0]
    return REMOTE[scheme](uri)
