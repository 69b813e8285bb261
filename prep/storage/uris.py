"""URIs: `scheme://...`, or a plain path for the local disk."""

import os
import re
from urllib.parse import unquote

from prep.errors import UserError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_FILE = re.compile(r"file://(?:localhost)?(/.*)", re.IGNORECASE | re.DOTALL)
_SECRETS = re.compile(r"\A[^/?#]*@|[?#].*", re.DOTALL)
_WEB = ("http", "https")


def scheme_of(uri: str) -> str:
    """Return the scheme in lower case, or nothing for a local path."""
    match = _SCHEME.match(uri)
    return match[1].lower() if match else ""


def is_web(uri: str) -> bool:
    return scheme_of(uri) in _WEB


def absolute(uri: str) -> str:
    """Return the form that means the same in every process, whatever its working directory."""
    if scheme_of(uri) == "file":
        if not (match := _FILE.fullmatch(uri)):
            raise UserError(f"{uri} is no whole path. Write file:///PATH, or leave file:// out.")
        uri = unquote(match[1])
    if scheme_of(uri):
        if not scheme_of(uri.rstrip("/")):  # What `s3://$BUCKET/` leaves if the variable is not set.
            raise UserError(f"{uri} names no place. Write the rest of the address after it.")
        return uri if is_web(uri) else uri.rstrip("/")
    # Not `resolve`: a link's own name, such as that of a file in the Hub's cache, tells its format.
    return os.path.abspath(os.path.expanduser(uri))  # noqa: PTH100, PTH111


def join(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names])


def shown(uri: str) -> str:
    """Return the form for messages and files: without a web address's password or signed query."""
    return f"{scheme_of(uri)}://{_SECRETS.sub('', uri.partition('://')[2])}" if is_web(uri) else uri
