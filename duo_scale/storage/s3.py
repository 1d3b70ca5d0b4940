"""A store in S3 or a compatible server, which retries through an outage."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import s3fs
from fsspec.asyn import sync

from duo_scale.config.environment import CHECKSUM_VARIABLE
from duo_scale.errors import StoreOutageError, UserError
from duo_scale.storage import s3_errors
from duo_scale.storage.bucket import CREDENTIALS_SECONDS, BucketStore
from duo_scale.storage.retries import retry_through_outage

T = TypeVar("T")

_DOUBTFUL_ATTEMPTS = 5
# s3fs uses one PUT below twice this. A killed PUT leaves nothing, where a multipart upload leaves parts.
_PART_BYTES = 2**30

# How the names of directory buckets, and of their access points, end.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")

# Sources whose keys the client never renews.
_FIXED_KEYS = ("env", "shared-credentials-file", "config-file")


class S3Store(BucketStore):
    """The objects under one prefix of a bucket."""

    ENDPOINT_ADVICE = "check the network and AWS_ENDPOINT_URL"
    RENEWAL_ADVICE = "use a role or a profile that renews itself, or keep them fresh in ~/.aws/credentials"
    CONDITION_ADVICE = "use AWS S3, a MinIO from 2025 or later, or a folder"
    SENDS_CONDITION = True

    @classmethod
    def _filesystem(cls, url: str) -> Any:
        bucket = url.split("/")[2]
        if bucket.endswith(_DIRECTORY_BUCKETS):
            raise UserError(
                f"{bucket} is a directory bucket (S3 Express One Zone), which lists its keys in no order, "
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
        return filesystem

    def _get(self, key: str, start: int | None, end: int | None) -> bytes:
        return self._fs.cat_file(key, start=start, end=end, max_concurrency=1)

    def _put(self, key: str, content: bytes, mode: str) -> None:
        self._fs.pipe_file(key, content, mode=mode, chunksize=_PART_BYTES)

    def _status(self, error: BaseException) -> int:
        return s3_errors.status_and_code(error)[0]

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

    def _reach(self) -> None:
        bucket, _, prefix = self._path.partition("/")
        self._fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{prefix}/".lstrip("/"), MaxKeys=1)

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
        """Goes by S3's error codes, which tell expired keys and damaged uploads from other refusals."""
        url = self._url(name)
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
                return time.monotonic() - expired_since < CREDENTIALS_SECONDS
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
