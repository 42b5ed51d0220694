"""Access to a bucket that one process has resolved and lends to its worker processes.

A worker never asks a source of credentials, and never renews anything. If the bucket refuses what
the worker was lent, the job fails at once. The lender then repeats it, and so renews the loan.
"""

import threading
from typing import TYPE_CHECKING, NamedTuple

from snapfs.store.address import Address, Request
from snapfs.store.signature import Keys

if TYPE_CHECKING:
    from snapfs.store.boto import Boto


class BucketLoan(NamedTuple):
    address: Address
    ca_bundle: str | None
    keys: Keys  # Their repr hides them.


class LentAccess:
    """Stands in for `Access` in a worker. `loan` may be replaced by one with newer keys."""

    def __init__(self, bucket: str, profile: str, loan: BucketLoan) -> None:
        self.loan = loan
        self._bucket, self._profile = bucket, profile
        self._lock = threading.Lock()
        self._boto: Boto | None = None

    @property
    def boto(self) -> "Boto":
        with self._lock:
            if self._boto is None:
                from snapfs.store.boto import Boto
                from snapfs.store.program import CredentialProcess

                address, ca_bundle, _ = self.loan
                boto = Boto(self._profile, address.region, CredentialProcess(None), self.keys)
                boto.send_to(*address.endpoint(self._bucket), ca_bundle)
                self._boto = boto
            return self._boto

    def keys(self) -> Keys:
        return self.loan.keys

    def ca_bundle(self) -> str | None:
        return self.loan.ca_bundle

    def request(self, key: str) -> Request:
        return self.loan.address.request(key, self.keys())

    def lend(self) -> BucketLoan:
        return self.loan

    def close(self) -> None:
        if self._boto:
            self._boto.close()
