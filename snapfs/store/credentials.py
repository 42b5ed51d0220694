"""Failures of whatever issues the AWS credentials, such as STS. They say nothing of the bucket.

Taken for the bucket's, a 404 from STS would mean that a ref is missing, and a 403 that the store
is read-only.
"""

from snapfs.errors import StoreError
from snapfs.store.refusal import EXPIRED, REJECTED, Refusal
from snapfs.store.retry import Transient

# STS has names of its own for keys that it doesn't know.
_STALE = EXPIRED | REJECTED | {"InvalidClientTokenId", "UnrecognizedClientException"}


class CredentialsUnavailable(Transient):
    def report(self, url: str, seconds: float, answered: bool) -> str:
        return (
            f"can't get AWS credentials: {self} (tried for {seconds:.0f} s). "
            "Check that their source is running, and that this worker can reach it."
        )


class CredentialsRefused(StoreError):
    def __init__(self, message: str, stale: str = "") -> None:
        super().__init__(message)
        self.stale = stale  # The cause, if newer keys or a newer token would cure it.


def missing(profile: str) -> StoreError:
    """Return the error for when no source has credentials. `profile` is the setting aws_profile."""
    if profile:
        return StoreError(
            f"found no AWS credentials in the profile {profile!r}. Give it aws_access_key_id and "
            "aws_secret_access_key, a role or a credential_process. Keys in the environment are "
            "ignored while aws_profile is set."
        )
    return StoreError(
        "found no AWS credentials. Set aws_profile to a profile that has some, or else set "
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. To read a public bucket, give --store "
        "its https:// address."
    )


def refused(source: str, refusal: Refusal) -> Exception:
    """Return what it means that `source` answered a request for credentials with an error."""
    cause = f"{source} refused the request ({refusal})"
    if refusal.may_pass or refusal.code == "IDPCommunicationError":
        return CredentialsUnavailable(cause, pause=refusal.pause)
    if refusal.code in _STALE:
        way_out = "The keys or the token that it was given are wrong or have expired: renew them."
        return CredentialsRefused(f"can't get AWS credentials: {cause}. {way_out}", cause)
    # MinIO answers a wrong secret with AccessDenied, as AWS does a role that may not be assumed.
    return CredentialsRefused(
        f"can't get AWS credentials: {cause}. Check the keys or the token that ask for the role, "
        "such as those of its source_profile. Then check the role's name and its trust policy, and "
        "the address in AWS_ENDPOINT_URL_STS or AWS_ENDPOINT_URL."
    )
