"""Telling which of S3's failures are worth another attempt, and explaining the others."""

import os
import ssl

import aiohttp
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError

from duo_scale.config.environment import redact
from duo_scale.errors import CredentialsError, StoreError, StoreRefusedError, UserError
from duo_scale.storage.retries import TRANSIENT_STATUSES

# What s3fs and the clients below it raise when a request fails.
CLIENT_ERRORS = (OSError, boto.BotoCoreError, aiohttp.ClientError)

_TRANSIENT_CODES = {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted"}
_DAMAGED_UPLOAD_CODES = {"IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
_CONFLICT = 409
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
_CREDENTIALS_ADVICE = (
    "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (or AWS_PROFILE), and AWS_ENDPOINT_URL"
)


def explain(verb: str, url: str, error: BaseException) -> Exception:
    """Returns the error to raise for a request that has failed for good, with its cause and the fix."""
    status, code = status_and_code(error)
    if refusal := _refused_connection(error):
        return StoreRefusedError(f"cannot {verb} {url}: {refusal}")
    if code == "NoSuchBucket":
        bucket = url.split("/")[2]
        return UserError(f"the bucket {bucket} does not exist; create it first")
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
        return CredentialsError(f"not allowed to {verb} {url} ({code or 'denied'}); {_CREDENTIALS_ADVICE}")
    if isinstance(error, boto.ParamValidationError) or code == "InvalidBucketName":
        return UserError(f"{url} does not start with a valid bucket name")
    cause = redact(str(getattr(error, "strerror", None) or error))
    if status:
        answer = f"HTTP {status}" if code in ("", str(status)) else f"HTTP {status}, {code}"
        return StoreRefusedError(f"cannot {verb} {url}: the server refused ({answer}): {cause}")
    return StoreError(f"cannot {verb} {url}: {cause}")


def status_and_code(error: BaseException) -> tuple[int, str]:
    """Returns the HTTP status and the S3 error code behind one of s3fs's errors."""
    response = getattr(error.__cause__, "response", None) or {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, response.get("Error", {}).get("Code", "")


def may_find_new_keys(error: BaseException) -> bool:
    """Says whether looking the keys up again may help. Keys in the environment never change."""
    is_refused = status_and_code(error)[1] in _EXPIRED_CODES and "AWS_ACCESS_KEY_ID" not in os.environ
    return is_refused or isinstance(error, boto.NoCredentialsError)


def is_transient(error: BaseException) -> bool:
    """Says whether the failure looks like an outage, which is worth waiting out."""
    status, code = status_and_code(error)
    if status:
        return status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    if _refused_connection(error):
        return False
    return isinstance(error, _BROKEN_CONNECTION) or isinstance(error.__cause__, _BROKEN_CONNECTION)


def is_doubtful(error: BaseException) -> bool:
    """Says whether this is a conflict or a damaged upload. A server that says so every time is refusing."""
    status, code = status_and_code(error)
    return status == _CONFLICT or code in _DAMAGED_UPLOAD_CODES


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
        if isinstance(cause, aiohttp.ClientHttpProxyError) and cause.status not in TRANSIENT_STATUSES:
            return f"the proxy refused (HTTP {cause.status}); check https_proxy and no_proxy"
    return None
