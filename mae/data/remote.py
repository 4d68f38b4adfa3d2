"""Open a shard wherever it is: a file, a URL through fsspec, or a `pipe:` command through webdataset."""

import os
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from webdataset.gopen import gopen_pipe

from mae.errors import RunError, UserError, require
from mae.redaction import redact, redact_urls, with_variable_names

Result = TypeVar("Result")

_RETRY_DELAYS = (0.25, 0.5, 1, 2, 4, 8)  # seconds
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "Last-Modified")

os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # its gRPC client hangs in a forked worker


def is_remote(location: str) -> bool:
    return bool(re.match(r"pipe:|\w+://", location))


def open_stream(location: str) -> AbstractContextManager[IO[bytes]]:
    if location.startswith("pipe:"):
        return gopen_pipe(location)
    if not is_remote(location):
        return Path(location).open("rb")
    filesystem, path = _filesystem(location)
    # Over HTTP, one request streams the shard; many servers cannot serve ranges, and the hub counts requests.
    is_streamed = _is_http(location) or location.startswith("hf://")
    return filesystem.open(path, "rb", **({"block_size": 0} if is_streamed else {}))


def identity(location: str) -> str:
    """A shard's place without its credentials, so that a new token does not mean a new index."""
    if location.startswith("pipe:"):
        return with_variable_names(location)
    return redact_urls(location) if re.search(r"\.(tar|tgz|gz)(\?|$)", location) and is_remote(location) else location


def version(location: str) -> str | None:
    """A text that changes when the shard does. A command's output has none."""
    if location.startswith("pipe:"):
        return None
    if not is_remote(location):
        status = Path(location).stat()
        return f"{status.st_size} {status.st_mtime_ns}"
    filesystem, path = _filesystem(location)
    details = retrying(lambda: filesystem.info(path), location)
    return " ".join(str(details.get(field)) for field in _VERSION_FIELDS)


def list_remote(location: str, endings: tuple[str, ...]) -> list[str]:
    """The shards that a URL stands for. Only a glob or a folder costs a request."""
    is_glob = "*" in location
    if location.startswith("pipe:") or _is_http(location) or (location.endswith(endings) and not is_glob):
        return [location]
    filesystem, path = _filesystem(location)
    paths = retrying(lambda: filesystem.glob(path) if is_glob else filesystem.find(path), location)
    return [filesystem.unstrip_protocol(path) for path in sorted(paths) if path.endswith(endings)]


def retrying(read: Callable[[], Result], location: str) -> Result:
    """Try again, with backoff, whatever may be a passing fault of the disk or the network."""
    delays = iter(_RETRY_DELAYS)
    while True:
        try:
            return read()
        except RunError:
            raise
        except Exception as error:  # each storage client has its own classes of error
            # fsspec reports every HTTP failure as a missing file, with the truth as its cause.
            cause = (error.__cause__ or error) if _is_http(location) else error
            status, name = _http_status(cause), redact(location)
            absence = "does not exist, or is private" if is_remote(location) else "does not exist"
            require(not isinstance(cause, FileNotFoundError) and status != 404, f"{name} {absence}.")
            require(
                not isinstance(cause, PermissionError) and status not in (401, 403),
                f"Access to {name} is denied. Check its permissions, or your credentials.",
            )
            if (delay := next(delays, None)) is None:
                raise RunError(f"Could not read {name}: {_describe(cause, location)}.") from None
            time.sleep(delay)


def _http_status(error: BaseException) -> int | None:
    """As aiohttp, gcsfs or the hub's client gives it."""
    if str(error).startswith("Forbidden"):
        return 403
    response = getattr(error, "response", None)
    return getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)


def _describe(error: BaseException, location: str) -> str:
    if location.startswith("pipe:") and (status := re.search(r"exit -?\d+", str(error))):
        return f"the command ended with {status[0]}"  # the full message repeats the command, secrets and all
    return redact_urls(str(error)) or type(error).__name__


def _is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def _filesystem(url: str) -> tuple[Any, str]:
    try:
        if not _is_http(url):
            return fsspec.url_to_fs(url)
        from aiohttp import ClientTimeout

        # By default a whole download must take under five minutes, proxies are ignored, and signed URLs are requoted.
        client = {"timeout": ClientTimeout(sock_connect=30, sock_read=60), "trust_env": True}
        return fsspec.url_to_fs(url, encoded="%" in url, client_kwargs=client | {"requote_redirect_url": False})
    except ImportError as error:
        raise UserError(f"Cannot open {redact(url)}: {error}. The `remote` extra has the clients.") from None
    except ValueError as error:
        raise UserError(f"Cannot open {redact(url)}: {error}.") from None
