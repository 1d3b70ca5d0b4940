"""A store in S3 or a compatible server, which retries through an outage."""

import os
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import s3fs
from fsspec.asyn import sync

from duo_scale.config.environment import CHECKSUM_VARIABLE
from duo_scale.errors import StoreError, StoreOutageError, StoreRefusedError, UserError
from duo_scale.storage import s3_errors
from duo_scale.storage.retries import retry_through_outage
from duo_scale.storage.store import Store

T = TypeVar("T")

_FIRST_CONTACT_SECONDS = 3
# Enough for an instance's credential service to answer. Missing keys must not hold GPUs for long.
_CREDENTIALS_SECONDS = 60
_DOUBTFUL_ATTEMPTS = 5
# s3fs uses one PUT below twice this. A killed PUT leaves nothing, where a multipart upload leaves parts.
_PART_BYTES = 2**30

# How the names of directory buckets, and of their access points, end.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")

# Sources whose keys the client never renews.
_FIXED_KEYS = ("env", "shared-credentials-file", "config-file")
_RANGE_NOT_SATISFIABLE = 416
_PRECONDITION_FAILED = 412


class S3Store(Store):
    """The objects under one prefix of a bucket."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._fs = filesystem
        self._path = path
        self.url = f"s3://{path}"

    @classmethod
    def connect(cls, path: str) -> Self:
        """Opens the store at BUCKET/PREFIX. No request is sent yet."""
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
                if s3_errors.status_and_code(error)[0] == _RANGE_NOT_SATISFIABLE:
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
                if (
                    isinstance(error, FileExistsError)
                    or s3_errors.status_and_code(error)[0] == _PRECONDITION_FAILED
                ):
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
            names += [entry["Key"].removeprefix(prefix) for entry in page.get("Contents", ())]
            if not page["IsTruncated"]:
                return [found for found in names if not found.startswith(".")]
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
        """Runs a request, retries it while that may help, and turns its failure into one of our errors."""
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
            if s3_errors.may_find_new_keys(error):
                expired_since = expired_since or time.monotonic()
                return time.monotonic() - expired_since < _CREDENTIALS_SECONDS
            if s3_errors.is_transient(error):
                return True
            if s3_errors.is_doubtful(error):
                doubtful_answers += 1
                return doubtful_answers < _DOUBTFUL_ATTEMPTS
            return False

        try:
            return retry_through_outage(request, is_retryable, f"{verb} {url}", patience)
        except StoreOutageError as outage:
            if outage.__cause__ and s3_errors.may_find_new_keys(outage.__cause__):
                raise s3_errors.explain(verb, url, outage.__cause__) from None
            raise
        except s3_errors.CLIENT_ERRORS as error:
            raise s3_errors.explain(verb, url, error) from None
