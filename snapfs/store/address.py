"""Where a bucket is, and for which region its requests are signed."""

import time
from typing import NamedTuple
from urllib.parse import quote

from snapfs.store.connection import HttpOrigin
from snapfs.store.signature import Keys, sign

# The origin, target and headers of an authorized GET.
Request = tuple[HttpOrigin, str, dict[str, str]]


class Address(NamedTuple):
    origin: HttpOrigin
    path: str  # The bucket's path on the origin. It is empty if the host's name holds the bucket's.
    region: str

    def request(self, key: str, keys: Keys) -> Request:
        path = f"{self.path}/{quote(key)}"
        return self.origin, path, sign(keys, self.region, str(self.origin), path, time.time())

    def endpoint(self, bucket: str) -> tuple[str, str]:
        """Return the endpoint and the addressing style with which boto3 reaches this address."""
        scheme = "https" if self.origin.tls else "http"
        if self.path.endswith(f"/{bucket}"):
            return f"{scheme}://{self.origin}{self.path.removesuffix(f'/{bucket}')}", "path"
        return f"{scheme}://{str(self.origin).removeprefix(f'{bucket}.')}{self.path}", "virtual"
