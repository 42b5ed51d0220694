"""Failures of the source of the AWS credentials, such as STS.

They must not be mistaken for failures of the bucket. Otherwise a 404 from STS would mean that a ref
is missing, and a 403 that the store is read-only.
"""

from snapfs.errors import StoreError
from snapfs.store.refusal import EXPIRED, REJECTED, Refusal
from snapfs.store.retry import Transient

# The codes for keys that are outdated. STS has two codes of its own for keys that it doesn't know.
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
        # The cause, if newer keys or a newer token would fix it. Otherwise it is empty.
        self.stale = stale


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
    """Return the exception to raise when `source` has refused a request for credentials."""
    cause = f"{source} refused the request ({refusal})"
    if refusal.is_retryable or refusal.code == "IDPCommunicationError":
        return CredentialsUnavailable(cause, pause=refusal.pause)
    if refusal.code in _STALE:
        advice = "The keys or the token that it was given are wrong or have expired: renew them."
        return CredentialsRefused(f"can't get AWS credentials: {cause}. {advice}", cause)
    # AccessDenied has two possible causes, and the message covers both. MinIO sends it for a wrong
    # secret, and AWS for a role that may not be assumed.
    return CredentialsRefused(
        f"can't get AWS credentials: {cause}. Check the keys or the token that ask for the role, "
        "such as those of its source_profile. Then check the role's name and its trust policy, and "
        "the address in AWS_ENDPOINT_URL_STS or AWS_ENDPOINT_URL."
    )
