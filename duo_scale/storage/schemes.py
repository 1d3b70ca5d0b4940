"""Which URLs name a bucket, and which kind of store opens each."""

import inspect
import pkgutil
import re
from typing import TYPE_CHECKING

from duo_scale.errors import UserError, first_line
from duo_scale.extras import require_extra

if TYPE_CHECKING:
    from duo_scale.storage.bucket import BucketStore

# The store of each scheme, and the optional library that it needs.
_CLOUDS = {
    **dict.fromkeys(("s3", "s3a"), ("s3.S3Store", None)),
    **dict.fromkeys(("gs", "gcs"), ("gcs.GcsStore", "gcsfs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("azure.AzureStore", "adlfs")),
}
_URL = re.compile(r"([A-Za-z][\w+.-]*)://.*", re.DOTALL)


def is_bucket(url: str) -> bool:
    """Says whether the URL is of a kind that can hold a store, other than a folder."""
    return _objection(url) is None


def open_bucket(url: str) -> "BucketStore":
    if objection := _objection(url):
        raise UserError(
            f"{url} cannot hold a store, as {objection}; use a folder or an s3:// URL, or gs:// or az://"
        )
    scheme, _, path = url.partition("://")
    scheme = scheme.lower()
    store, library = _CLOUDS.get(scheme, ("bucket.BucketStore", None))
    if library:
        require_extra(library)
    if scheme in _CLOUDS:
        path = "/".join(part for part in path.split("/") if part)
    if not path.rstrip("/"):
        raise UserError(f"the URL needs a bucket, as in {scheme}://BUCKET/PREFIX")
    return pkgutil.resolve_name(f"{__package__}.{store}").connect(f"{scheme}://{path.rstrip('/')}")


def _objection(url: str) -> str | None:
    """Says why a URL cannot hold a store, as far as that shows without a request."""
    parts = _URL.fullmatch(url)
    scheme = parts[1].lower() if parts else None
    if scheme in _CLOUDS:
        return None
    if scheme is None or "::" in url:
        return "it is not one plain URL"
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    try:
        kind = fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        return f"fsspec cannot open it ({first_line(error)})"
    if issubclass(kind, MemoryFileSystem):
        return "it lives in one process's memory, where workers cannot see it and nothing lasts"
    put = kind._pipe_file if kind.async_impl else kind.pipe_file
    # fsspec's own methods refuse a create, or look first and then write, so two writers could both win.
    has_own_create = not put.__module__.startswith("fsspec.") and "mode" in inspect.signature(put).parameters
    return None if has_own_create else "it has no conditional create, which commits checkpoints"
