"""A store in S3 or a compatible server, which retries through an outage."""

import os
import ssl
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import aiohttp
import s3fs
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from duo_scale.config.environment import CHECKSUM_VARIABLE, redact
from duo_scale.errors import (
    CredentialsError,
    StoreError,
    StoreOutageError,
    StoreRefusedError,
    UserError,
)
from duo_scale.storage.outages import retrying
from duo_scale.storage.store import Store

T = TypeVar("T")

_FIRST_CONTACT_SECONDS = 3
# Enough for an instance's credential service to answer. Missing keys must not hold GPUs for long.
_CREDENTIALS_SECONDS = 60
# s3fs uses one PUT below twice this. A killed PUT leaves nothing, where a multipart upload leaves parts.
_PART_BYTES = 2**30

# How the names of directory buckets, and of their access points, end.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted"}
# An upload may be damaged on its way, or meet another. A server that says so every time is refusing it.
_DAMAGED_UPLOAD_CODES = {"IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
_CONFLICT = 409
_DOUBTFUL_ATTEMPTS = 5
# OpenSSL's reasons, when the server speaks plain HTTP or a version of TLS that the client does not.
_NO_COMMON_PROTOCOL = {
    "WRONG_VERSION_NUMBER",
    "RECORD_LAYER_FAILURE",
    "UNSUPPORTED_PROTOCOL",
    "TLSV1_ALERT_PROTOCOL_VERSION",
}
_BROKEN_CONNECTION = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.CredentialRetrievalError,
    ResponseParserError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)
# Keys that have expired or been replaced. MinIO forgets them, and so gives the last two.
_EXPIRED_CODES = {
    "ExpiredToken",
    "TokenRefreshRequired",
    "InvalidToken",
    "InvalidTokenId",
    "InvalidAccessKeyId",
}
# Sources whose keys the client never renews.
_FIXED_KEYS = ("env", "shared-credentials-file", "config-file")
_CREDENTIALS_ADVICE = (
    "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (or AWS_PROFILE), and AWS_ENDPOINT_URL"
)


class S3Store(Store):
    def __init__(self, filesystem: Any, path: str) -> None:
        self._fs = filesystem
        self._path = path
        self.url = f"s3://{path}"

    @classmethod
    def connect(cls, path: str) -> Self:
        parts = [part for part in path.split("/") if part]
        if not parts:
            raise UserError("an S3 URL needs a bucket, as in s3://BUCKET/PREFIX")
        if parts[0].endswith(_DIRECTORY_BUCKETS):
            raise UserError(
                f"{parts[0]} is a directory bucket (S3 Express One Zone), which lists its keys in no order, "
                "so a run's journal could not be followed; use a general purpose bucket"
            )
        config = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 32,
            # Over HTTPS, botocore would end each upload with a checksum trailer, which many servers refuse.
            # Without one it signs the body's SHA-256, so the server still notices damage.
            "request_checksum_calculation": os.environ.get(CHECKSUM_VARIABLE) or "when_required",
            "response_checksum_validation": "when_required",
        }
        filesystem = s3fs.S3FileSystem(
            use_listings_cache=False, skip_instance_cache=True, config_kwargs=config
        )
        # Retrying is done here, against one deadline.
        filesystem.retries = 1
        filesystem.read_timeout = 120
        return cls(filesystem, "/".join(parts))

    def child(self, name: str) -> Self:
        return type(self)(self._fs, self._key(name))

    def _key(self, name: str) -> str:
        return f"{self._path}/{name}".rstrip("/")

    def read(self, name: str, span: tuple[int, int] | None = None) -> bytes:
        start, end = span or (None, None)

        def get() -> bytes:
            try:
                return self._fs.cat_file(self._key(name), start=start, end=end, max_concurrency=1)
            except OSError as error:
                if _response(error)[0] == 416:
                    return b""
                raise

        return self._call("read", name, get)

    def write(self, name: str, content: bytes) -> None:
        self._call("write", name, lambda: self._fs.pipe_file(self._key(name), content, chunksize=_PART_BYTES))

    def create(self, name: str, content: bytes) -> bool:
        attempts = 0

        def put() -> bool:
            nonlocal attempts
            attempts += 1
            try:
                self._fs.pipe_file(self._key(name), content, mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or _response(error)[0] == 412:
                    return False
                raise
            return True

        # An earlier attempt may have succeeded and lost only its answer.
        return self._call("write", name, put) or (attempts > 1 and self.read(name) == content)

    def exists(self, name: str) -> bool:
        try:
            self.read(name, (0, 1))
        except FileNotFoundError:
            return False
        return True

    def list(self, folder: str) -> list[str]:
        try:
            paths = self._call("list", folder, lambda: self._fs.ls(self._key(folder) + "/", detail=False))
        except FileNotFoundError:
            return []
        names = {path[len(self._key(folder)) :].strip("/") for path in paths}
        return sorted(name for name in names if name and not name.startswith("."))

    def list_after(self, folder: str, name: str) -> Sequence[str]:
        bucket, _, prefix = f"{self._key(folder)}/".partition("/")
        query = {"Bucket": bucket, "Prefix": prefix, "StartAfter": prefix + name, "Delimiter": "/"}
        names: list[str] = []
        while True:
            page = self._call("list", folder, lambda: self._fs.call_s3("list_objects_v2", **query))
            names += [each["Key"].removeprefix(prefix) for each in page.get("Contents", ())]
            if not page["IsTruncated"]:
                return [each for each in names if not each.startswith(".")]
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _objects(self, folder: str) -> dict[str, Any]:
        return self._call("list", folder, lambda: self._fs.find(self._key(folder), detail=True))

    def size(self, folder: str) -> int:
        return sum(info["size"] for info in self._objects(folder).values())

    def delete(self, name: str) -> None:
        for key in self._objects(name):
            self._call("delete", name, lambda key=key: self._fs.rm_file(key))  # type: ignore[misc]

    def check(self, writable: bool = False) -> None:
        bucket, _, prefix = self._path.partition("/")

        def list_one() -> None:
            self._fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{prefix}/".lstrip("/"), MaxKeys=1)

        try:
            self._call("reach", "", list_one, _FIRST_CONTACT_SECONDS)
        except StoreRefusedError as error:
            raise UserError(str(error)) from None
        except StoreError as error:
            raise UserError(f"{error}; check the network and AWS_ENDPOINT_URL") from None
        if writable:
            probe = f".{uuid.uuid4().hex}.probe"
            exclusive = self.create(probe, b"first") and not self.create(probe, b"second")
            self.delete(probe)
            if not exclusive:
                raise UserError(
                    f"{self.url} ignores conditional writes (If-None-Match), which commit checkpoints; "
                    "use AWS S3, a MinIO from 2025 or later, or a folder"
                )

    def has_expiring_keys(self) -> bool:
        """Says whether the keys in use are temporary ones that nothing renews."""
        keys = self._fs.connect()._get_credentials()
        return (
            keys is not None
            and keys.method in _FIXED_KEYS
            and bool(sync(self._fs.loop, keys.get_frozen_credentials).token)
        )

    def keeps_deleted_objects(self) -> bool:
        """Says whether the bucket is versioned and has no rule that expires old versions here."""
        bucket, _, prefix = self._path.partition("/")
        try:
            if self._fs.call_s3("get_bucket_versioning", Bucket=bucket).get("Status") != "Enabled":
                return False
        except OSError:
            return False
        try:
            rules = self._fs.call_s3("get_bucket_lifecycle_configuration", Bucket=bucket)["Rules"]
        except OSError:
            return True
        return not any(
            rule["Status"] == "Enabled"
            and "NoncurrentVersionExpiration" in rule
            and f"{prefix}/runs/".lstrip("/").startswith(rule.get("Filter", rule).get("Prefix", ""))
            for rule in rules
        )

    def _call(self, verb: str, name: str, action: Callable[[], T], patience: float | None = None) -> T:
        url = f"s3://{self._key(name)}"
        expired_since = None
        doubtful_answers = 0

        def request() -> T:
            # A client looks for its keys only once, when it is made.
            if expired_since is not None:
                self._fs.connect(refresh=True)
            return action()

        def is_retryable(error: Exception) -> bool:
            nonlocal expired_since, doubtful_answers
            if _may_find_new_keys(error):
                expired_since = expired_since or time.monotonic()
                return time.monotonic() - expired_since < _CREDENTIALS_SECONDS
            if _is_transient(error):
                return True
            status, code = _response(error)
            if status == _CONFLICT or code in _DAMAGED_UPLOAD_CODES:
                doubtful_answers += 1
                return doubtful_answers < _DOUBTFUL_ATTEMPTS
            return False

        try:
            return retrying(request, is_retryable, f"{verb} {url}", patience)
        except StoreOutageError as outage:
            if outage.__cause__ and _may_find_new_keys(outage.__cause__):
                raise self._explain(verb, url, outage.__cause__) from None
            raise
        except (OSError, boto.BotoCoreError, aiohttp.ClientError) as error:
            raise self._explain(verb, url, error) from None

    def _explain(self, verb: str, url: str, error: BaseException) -> Exception:
        status, code = _response(error)
        if refusal := _refused_connection(error):
            return StoreRefusedError(f"cannot {verb} {url}: {refusal}")
        if code == "NoSuchBucket":
            return UserError(f"the bucket {self._path.partition('/')[0]} does not exist; create it first")
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(url)
        if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError | boto.ProfileNotFound):
            return CredentialsError(f"no credentials were found for {url}; {_CREDENTIALS_ADVICE}")
        if code in _EXPIRED_CODES or isinstance(error, boto.SSOError | boto.TokenRetrievalError):
            return CredentialsError(
                f"the keys for {url} have expired or are not valid ({code or 'single sign-on'}); renew them "
                "and run the same command, which goes on from the last checkpoint. For new keys, "
                f"{_CREDENTIALS_ADVICE}"
            )
        # s3fs also makes a PermissionError of some answers that have nothing to do with the keys.
        if isinstance(error, PermissionError) and status in (0, 401, 403):
            # The server's own words can quote the key.
            return CredentialsError(
                f"not allowed to {verb} {url} ({code or 'denied'}); {_CREDENTIALS_ADVICE}"
            )
        if isinstance(error, boto.ParamValidationError) or code == "InvalidBucketName":
            return UserError(f"{url} does not start with a valid bucket name")
        cause = redact(str(getattr(error, "strerror", None) or error))
        if status:
            answer = f"HTTP {status}" if code in ("", str(status)) else f"HTTP {status}, {code}"
            return StoreRefusedError(f"cannot {verb} {url}: the server refused ({answer}): {cause}")
        return StoreError(f"cannot {verb} {url}: {cause}")


def _response(error: BaseException) -> tuple[int, str]:
    """Returns the HTTP status and the S3 error code behind one of s3fs's errors."""
    response = getattr(error.__cause__, "response", None) or {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, response.get("Error", {}).get("Code", "")


def _may_find_new_keys(error: BaseException) -> bool:
    """Says whether looking the keys up again may help. Keys in the environment never change."""
    is_refused = _response(error)[1] in _EXPIRED_CODES and "AWS_ACCESS_KEY_ID" not in os.environ
    return is_refused or isinstance(error, boto.NoCredentialsError)


def _is_transient(error: BaseException) -> bool:
    status, code = _response(error)
    if status:
        return status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    if _refused_connection(error):
        return False
    return isinstance(error, _BROKEN_CONNECTION) or isinstance(error.__cause__, _BROKEN_CONNECTION)


def _refused_connection(error: BaseException) -> str | None:
    """Explains a failure to connect that no waiting can cure. Returns None for any other error."""
    if not isinstance(error, boto.ConnectionError | boto.HTTPClientError):
        return None
    # botocore's error holds the one that it replaces, and aiohttp's in turn holds OpenSSL's.
    replaced = error.kwargs.get("error")
    for cause in (replaced, getattr(replaced, "__cause__", None)):
        reason = getattr(cause, "reason", None)
        # The only file that connecting reads is the bundle.
        if (
            isinstance(cause, FileNotFoundError | IsADirectoryError)
            or reason == "NO_CERTIFICATE_OR_CRL_FOUND"
        ):
            return f"the file of trusted certificates cannot be read ({cause}); check AWS_CA_BUNDLE"
        if isinstance(cause, ssl.SSLCertVerificationError) and hasattr(cause, "verify_message"):
            return (
                f"the server's certificate is not trusted ({cause.verify_message.rstrip('.')}); check the "
                "host in AWS_ENDPOINT_URL and, for a private authority, set AWS_CA_BUNDLE on every node"
            )
        if isinstance(cause, ssl.SSLError) and reason in _NO_COMMON_PROTOCOL:
            return (
                f"the server does not speak this client's TLS ({reason}); check the scheme and the "
                "port in AWS_ENDPOINT_URL"
            )
        if isinstance(cause, aiohttp.ClientHttpProxyError) and cause.status not in _TRANSIENT_STATUSES:
            return f"the proxy refused (HTTP {cause.status}); check https_proxy and no_proxy"
    return None
