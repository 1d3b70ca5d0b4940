"""A store in Google Cloud Storage."""

import inspect
import os
from typing import Any

import requests
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, NonRetryableError
from google.auth.exceptions import GoogleAuthError, TransportError

from duo_scale.errors import UserError
from duo_scale.storage.bucket import FORBIDDEN, UNAUTHORIZED, BucketStore

# gcsfs uses one request below this. A longer upload's session would fail with errors that hide their cause.
_PART_BYTES = 2**30
_BAD_REQUEST = 400


class _FileSystem(GCSFileSystem):
    """gcsfs without its own retries.

    It would repeat a create whose answer was lost, and then report its own object as someone else's.
    """

    _request = inspect.unwrap(GCSFileSystem._request)


class GcsStore(BucketStore):
    """The objects under one prefix of a bucket. A create is an upload with `ifGenerationMatch=0`."""

    ENDPOINT_ADVICE = "check the network and STORAGE_EMULATOR_HOST"
    CREDENTIALS_ADVICE = (
        "check GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`, and give the "
        "account the role Storage Object User"
    )
    # gcsfs reports HTTP 502 as one of requests' errors.
    BROKEN_CONNECTION = (*BucketStore.BROKEN_CONNECTION, requests.ConnectionError, TransportError)
    SENDS_CONDITION = True

    @classmethod
    def _filesystem(cls, url: str) -> Any:
        # gcsfs would ask the metadata server what kind of machine this is, to tell Google in each request.
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        # As in Google's own clients, an emulator is sent no real credentials.
        is_emulated = os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default")
        options = {"token": "anon"} if is_emulated else {}
        return _FileSystem(use_listings_cache=False, skip_instance_cache=True, **options)

    def _put(self, key: str, content: bytes, mode: str) -> None:
        self._fs.pipe_file(key, content, mode=mode, chunksize=_PART_BYTES)

    def _reach(self) -> None:
        bucket, _, prefix = self._path.partition("/")
        try:
            self._fs.ls(bucket, prefix=f"{prefix}/".lstrip("/"), max_results=1)
        except FileNotFoundError:
            raise UserError(f"the bucket {bucket} does not exist; create it first") from None

    def _renew_keys(self) -> None:
        # gcsfs looks only once, and goes on with no credentials if it finds none.
        self._fs.credentials.connect(self._fs.credentials.token)

    def _status(self, error: BaseException) -> int:
        if isinstance(error, HttpError):
            return int(error.code or 0)
        if isinstance(error, GoogleAuthError | NonRetryableError):
            return UNAUTHORIZED
        # gcsfs keeps these statuses only as words.
        if isinstance(error, OSError) and str(error).startswith("Forbidden"):
            return FORBIDDEN
        if isinstance(error, ValueError) and str(error).startswith("Bad Request"):
            return _BAD_REQUEST
        return super()._status(error)
