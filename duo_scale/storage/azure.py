"""A store in Azure Blob Storage."""

from typing import Any

from adlfs import AzureBlobFileSystem
from azure.core import exceptions as azure
from azure.storage.blob.aio import BlobServiceClient
from fsspec.asyn import sync

from duo_scale.errors import UserError
from duo_scale.storage.bucket import UNAUTHORIZED, BucketStore, causes

# The most that Azure takes in one request.
_REQUEST_BYTES = 5000 * 2**20


class _FileSystem(AzureBlobFileSystem):
    """adlfs with a client that sends each object in one request, and only once.

    From 64 MiB on it would stage blocks, named by their offsets, so a create could commit a rival's blocks.
    And it would repeat a create whose answer was lost, and then report its own object as someone else's.
    """

    service_client: BlobServiceClient

    def do_connect(self) -> None:
        super().do_connect()
        self.service_client = BlobServiceClient(
            self.service_client.url,
            self.service_client.credential,
            retry_total=0,
            max_single_put_size=_REQUEST_BYTES,
            max_single_get_size=_REQUEST_BYTES,
        )


class AzureStore(BucketStore):
    """The blobs under one prefix of a container. A create is an upload with `If-None-Match: *`.

    Listings go straight to Azure's client. adlfs takes a missing container for an empty one, and to list one
    folder it also walks every other whose name begins alike.
    """

    ENDPOINT_ADVICE = "check the network, and AZURE_STORAGE_ACCOUNT_NAME or AZURE_STORAGE_CONNECTION_STRING"
    CREDENTIALS_ADVICE = (
        "check AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY "
        "or an identity that has the role Storage Blob Data Contributor"
    )
    RENEWAL_ADVICE = "use a managed identity or the account's key, or a SAS token that outlasts the run"
    BROKEN_CONNECTION = (
        *BucketStore.BROKEN_CONNECTION,
        azure.ServiceRequestError,
        azure.ServiceResponseError,
        azure.IncompleteReadError,
    )
    SENDS_CONDITION = True

    @classmethod
    def _filesystem(cls, url: str) -> Any:
        if "#" in url:
            raise UserError(f"adlfs would read {url} only up to its #; choose a name without one")
        # The URL may name the account, as in abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/PREFIX.
        options = _FileSystem._get_kwargs_from_urls(url)
        return _FileSystem(use_listings_cache=False, skip_instance_cache=True, **options)

    def has_expiring_keys(self) -> bool:
        return "sig=" in self._fs.service_client.url

    def _listed(self, key: str, ending: str, is_recursive: bool, most: int | None = None) -> dict[str, int]:
        """Returns the sizes, by path, of the blobs whose paths begin with `key` and `ending`."""
        name, _, prefix = f"{key}{ending}".partition("/")

        async def listed() -> dict[str, int]:
            container = self._fs.service_client.get_container_client(name)
            pages = container.list_blobs if is_recursive else container.walk_blobs
            sizes = {}
            async for blob in pages(name_starts_with=prefix or None, results_per_page=most):
                sizes[f"{name}/{blob.name}"] = blob.get("size", 0)
                if len(sizes) == most:
                    break
            return sizes

        return sync(self._fs.loop, listed)

    def _paths_in(self, key: str) -> Any:
        return self._listed(key, "/", is_recursive=False)

    def _sizes_under(self, key: str) -> dict[str, int]:
        # A blob comes before all others whose paths begin with its own.
        first = self._listed(key, "", is_recursive=True, most=1)
        itself = {key: first[key]} if key in first else {}
        return itself | self._listed(key, "/", is_recursive=True)

    def _reach(self) -> None:
        self._listed(self._path, "/", is_recursive=True, most=1)

    def _status(self, error: BaseException) -> int:
        for cause in causes(error):
            if isinstance(cause, azure.HttpResponseError) and cause.status_code:
                return cause.status_code
            # With no status, it is azure-identity that has found no credentials.
            if isinstance(cause, azure.ClientAuthenticationError):
                return UNAUTHORIZED
        return super()._status(error)

    def _explain(self, verb: str, url: str, error: Exception) -> Exception:
        if any(getattr(cause, "error_code", None) == "ContainerNotFound" for cause in causes(error)):
            return UserError(f"the container {self._path.partition('/')[0]} does not exist; create it first")
        return super()._explain(verb, url, error)
