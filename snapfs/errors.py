"""Expected failures. Each prints as one short message: the cause, then the way out."""


class SnapfsError(Exception):
    """The base of every failure that snapfs reports on purpose."""

    exit_status = 1


class UsageError(SnapfsError):
    """The call itself is wrong: a bad name, URL, setting or combination of arguments."""

    exit_status = 2


class NotFoundError(SnapfsError):
    """A ref, snapshot, object, path or replica does not exist."""


class UntrustedError(NotFoundError):
    """A ref exists, but no allowed signer has signed it. So it counts as missing."""


class CorruptError(SnapfsError):
    """Stored bytes exist, but fail their check or break the format's rules."""


class PlainObjectError(CorruptError):
    """An object in an encrypted store is not encrypted, so anyone may have written it."""


class UnsupportedError(SnapfsError):
    """An object needs a format version or a feature that this release doesn't know."""


class StoppedError(SnapfsError):
    """A replica was asked to stop before its start was over."""


class FilteredExitError(SnapfsError):
    """A cold start failed before it was ready, perhaps for what snapfs's seccomp filter refused."""


class StoreError(SnapfsError):
    """The store refused a request, and asking again would not help."""


class ReadOnlyError(StoreError):
    """The store can't be written or listed, or not with these credentials."""


class LockedError(StoreError):
    """The key is missing, wrong or out of reach, or a key is set and the store is plain."""


class WrongKeyError(LockedError):
    """The settings don't fit the store: no key for an encrypted one, or a key that isn't its."""


class NoStoreError(LockedError):
    """A key is set, and the store is empty: it has had no `init`, or its disk isn't mounted."""


class UnavailableError(StoreError):
    """The store kept failing until the retry deadline. It may work again later."""
