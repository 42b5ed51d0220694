"""The random generators that snapfs can't reseed, and what to do about each."""

from typing import NamedTuple


class Kind(NamedTuple):
    effect: str
    fix: str
    marker: bytes = b""  # A string constant that identifies the library, even in a stripped build.


_LATER = "Make no TLS connection and no key before the snapshot"

KINDS = {
    "node": Kind(
        "Node's Math.random(), crypto.randomUUID() and crypto.randomInt() give the same values in "
        "every replica.",
        "Take secrets and ids from crypto.randomBytes(), crypto.getRandomValues() or "
        "crypto.randomUUID({disableEntropyCache: true}). These and TLS are reseeded.",
        b"internal/crypto/random\0",
    ),
    "jvm": Kind(
        "A JVM's Math.random(), and each Random and each SecureRandom of the kind DRBG or SHA1PRNG "
        "that it has used, give the same values in every replica.",
        "Take secrets and ids from new SecureRandom() or UUID.randomUUID(), which read the "
        "kernel's generator.",
        b"JNI_CreateJavaVM\0",
    ),
    "python": Kind(
        "Python's random and numpy.random give the same values in every replica.",
        "Import snapfs.app in each process to reseed them. secrets and uuid4() are safe.",
        b"PYTHONHASHSEED\0",
    ),
    "redis": Kind(
        "The ACL GENPASS of Redis or Valkey gives the same passwords in every replica.",
        "Make passwords outside it, for example with `openssl rand -hex 32`.",
        b"ACL GENPASS argument must be",
    ),
    "gnutls": Kind(
        "GnuTLS makes the same keys in every replica, if it was used before the snapshot.",
        f"{_LATER}, or call gnutls_rnd_refresh() on each thread after the restore.",
        b"GNUTLS_DEBUG_LEVEL\0",
    ),
    "nss": Kind(
        "NSS makes the same keys in every replica, if it was initialized before the snapshot.",
        "Initialize it after the restore, or end TLS in a proxy.",
        b"NSS_DISABLE_HW_AES\0",
    ),
    "boringssl": Kind(
        "BoringSSL or AWS-LC can make the same keys in every replica, if it was used before the "
        "snapshot.",
        f"{_LATER}, or end TLS in a proxy.",
        b"OPENSSL_internal\0",
    ),
    "libressl": Kind(
        "LibreSSL can make the same keys in every replica, if it was used before the snapshot.",
        f"{_LATER}, or build the program with OpenSSL.",
    ),
    "mbedtls": Kind(
        "Each generator of Mbed TLS that was seeded before the snapshot makes the same keys in "
        "every replica.",
        "Seed it after the restore, or call mbedtls_ctr_drbg_reseed() then.",
        b"CTR_DRBG - The entropy source failed\0",
    ),
    "wolfssl": Kind(
        "Each generator of wolfSSL that was seeded before the snapshot makes the same keys in "
        "every replica.",
        "Call wc_InitRng() after the restore.",
        b"RNG required but not provided\0",
    ),
    "old-openssl": Kind(
        "An OpenSSL from before 1.1.1d can make the same keys in every replica.",
        "Upgrade it, or call RAND_poll() after the restore.",
    ),
    "new-openssl": Kind(
        "An OpenSSL that is newer than this snapfs can make the same keys in every replica, if it "
        "was used before the snapshot.",
        "Upgrade snapfs, or pass fresh bytes to RAND_seed() after the restore.",
    ),
    "unreadable": Kind(
        "A library could not be read, so a generator in it may repeat in every replica.",
        "Check the filesystem that holds it, and take the snapshot again.",
    ),
    "gvisor": Kind(
        "gVisor hides its processes, so nothing in them is reseeded: OpenSSL makes the same TLS "
        "keys in every replica, if it was used before the snapshot.",
        f"{_LATER}, end TLS in a proxy, or use --runtime runc.",
    ),
}
# This describes a kind of generator that a later release has stored and this one doesn't know.
UNKNOWN = Kind("A generator is the same in every replica.", "Upgrade snapfs to see what to do.")
