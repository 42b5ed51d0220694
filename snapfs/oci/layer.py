"""One layer's tar, as entries and their bytes.

`tarfile` parses the headers. It takes a damaged or missing header for the end of the archive, so
this module looks at the end itself, and then reads on to the last byte to check the digests.
"""

import logging
import re
import stat
import tarfile
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import IO, NamedTuple, cast

from snapfs import text
from snapfs.format.entry import Entry
from snapfs.oci.flatten import MAX_ENTRIES, MAX_PATH_BYTES, LayerError, clean
from snapfs.oci.stream import ForwardReader, checked, decompressed

log = logging.getLogger(__name__)

# A layer may unpack to the allowance plus this many times its stored size. gzip can't expand more
# than 1,032 times. zstd can on runs of zeros, and the allowance covers those in real images.
MAX_EXPANSION = 1100
EXPANSION_ALLOWANCE_BYTES = 8 << 30
# This applies to any layer or file. It is the only limit for a pipe, whose size is unknown.
MAX_LAYER_BYTES = 4 << 40
# Long names and attributes are read whole. Linux allows 64 KiB for an attribute.
MAX_HEADER_BYTES = 1 << 20

_TYPES = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    b"D": stat.S_IFDIR,  # From `tar -g`, with a list of its names as data.
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
    tarfile.LNKTYPE: stat.S_IFREG,
    **dict.fromkeys(tarfile.REGULAR_TYPES, stat.S_IFREG),
}
_VOLUME_LABEL = b"V"
# `tar -g` puts times where POSIX has the start of a long name, and `tarfile` takes them for one.
_GNU_TIMES = re.compile(rb".{257}ustar  \0.{80}([0-7 ]{11,}|[\x80\xff][^\0]*)\0", re.DOTALL)
_XATTR = "SCHILY.xattr."
# These describe the machine that built the layer, and would change how our overlay behaves.
HOST_XATTRS = (b"trusted.overlay.", b"user.overlay.", b"security.selinux")


class Layer(NamedTuple):
    name: str  # For messages.
    open: Callable[[], Iterator[bytes]]  # Its bytes as stored.
    size: int | None
    digest: str | None = None  # Of the stored bytes.
    diff_id: str | None = None  # Of the plain tar.
    offset: int = 0  # Where it lies in an archive.


def entries(layer: Layer, warn: bool = True) -> Iterator[tuple[Entry, Iterator[bytes | int]]]:
    """Yield each entry with its bytes and holes, which can be read until the next one is taken."""
    stored = checked(layer.open(), layer.digest, "digest")
    # An uncompressed layer's digest and diff id are equal, so one check is enough.
    diff_id = None if layer.diff_id == layer.digest else layer.diff_id
    stream = TarStream(checked(decompressed(stored), diff_id, "diff id"), layer.size)
    has_digest = bool(layer.digest or layer.diff_id)
    for header in stream.headers(needs_end=not has_digest, any_tail=has_digest):
        try:
            entry = _entry(header)
        except (ArithmeticError, ValueError) as error:
            raise LayerError(f"{text.printable(header.name)} has a damaged tar header") from error
        if warn and _loses_acl(header.pax_headers):
            warn = False
            log.warning(
                "leaving out the ACLs of %s and any others that `tar --acls` wrote as text. "
                "To keep them, make the tar with GNU tar's --xattrs.",
                text.printable(header.name[:200]),
            )
        yield entry, _data(stream, header)


class TarStream(ForwardReader):
    def __init__(
        self, blocks: Iterator[bytes], stored_size: int | None, file: IO[bytes] | None = None
    ) -> None:
        super().__init__(blocks, file)
        self._last_read = b""
        self._limit = MAX_LAYER_BYTES
        if stored_size is not None:
            self._limit = min(self._limit, EXPANSION_ALLOWANCE_BYTES + MAX_EXPANSION * stored_size)

    def read(self, size: int) -> bytes:
        if size > MAX_HEADER_BYTES:
            raise LayerError(f"it has a tar header over the limit of {text.size(MAX_HEADER_BYTES)}")
        self._check_size(self.tell())
        self._last_read = super().read(size)
        return self._last_read

    def headers(self, needs_end: bool, any_tail: bool = False) -> Iterator[tarfile.TarInfo]:
        """Yield every header. A block of zeros ends them, and only zeros may follow it.

        Some builders leave out that block. Where a digest proves that the layer is whole, it is not
        required (`needs_end` is false), and anything may follow two blocks of zeros (`any_tail`),
        as container runtimes allow.
        """
        ended = False
        if not self.at_end():
            try:
                yield from self._parse()
            except (
                tarfile.TarError,
                RecursionError,
                ValueError,
                IndexError,
                OverflowError,
            ) as error:
                raise LayerError(f"it is not a tar archive, or is damaged ({error})") from error
            ended = self._last_read == bytes(tarfile.BLOCKSIZE)
        if not ended and not self.at_end():
            raise LayerError(f"it has a damaged tar header before byte {self.tell():,}")
        if not ended and needs_end:
            raise LayerError("it is truncated")
        end = self.tell() - tarfile.BLOCKSIZE
        tail = self.read(tarfile.BLOCKSIZE)
        while tail:
            if tail.count(0) < len(tail):
                raise LayerError(
                    f"it has data after the zeros that end a tar, at byte {end:,}: so it is "
                    "damaged, several tars in a row, or no tar at all"
                )
            while (tail := self.read(MAX_HEADER_BYTES)) and any_tail:
                pass

    def _parse(self) -> Iterator[tarfile.TarInfo]:
        with tarfile.TarFile(fileobj=cast(IO[bytes], self), encoding="utf-8") as tar:
            count = 0
            while header := tar.next():
                count += 1
                if count > MAX_ENTRIES:
                    raise LayerError(f"it has more than {MAX_ENTRIES:,} entries, the limit")
                self._check_size(tar.offset)
                tar.members.clear()  # type: ignore[attr-defined]
                if times := _GNU_TIMES.match(self._last_read):
                    prefix = times[1].decode("utf-8", "surrogateescape")
                    header.name = header.name.removeprefix(f"{prefix}/")
                if header.type != _VOLUME_LABEL:
                    yield header
                if self.seek(tar.offset) <= tar.offset - tarfile.BLOCKSIZE:
                    raise LayerError("it is truncated")
                self._last_read = b""
                if self.at_end():
                    return

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise LayerError(f"it unpacks to more than {text.size(self._limit)}, its limit")


def _entry(header: tarfile.TarInfo) -> Entry:
    name = text.printable(header.name[:200])
    if header.type not in _TYPES:
        raise LayerError(f"{name} has the unknown tar type {text.printable(header.type)}")
    path, target = _bytes(header.name), _bytes(header.linkname)
    if max(len(path), len(target)) > MAX_PATH_BYTES:
        raise LayerError(f"{name} has a path or a target over {MAX_PATH_BYTES} bytes long")
    if header.size > MAX_LAYER_BYTES:
        raise LayerError(f"{name} is larger than {text.size(MAX_LAYER_BYTES)}, the limit")
    mtime_ns = int(Decimal(header.pax_headers.get("mtime", header.mtime)).min(1 << 63) * 10**9)
    numbers = (header.uid, header.gid, header.devmajor, header.devminor)
    if header.size < 0 or abs(mtime_ns) >> 63 or not all(0 <= n < 1 << 32 for n in numbers):
        raise ValueError("a number is out of range")
    link = clean(target) if header.islnk() else b""
    if (header.islnk() and not link) or (header.issym() and (not target or b"\0" in target)):
        raise LayerError(f"the link {name} has no valid target")
    xattrs = {
        _bytes(key.removeprefix(_XATTR)): _bytes(value)
        for key, value in header.pax_headers.items()
        if key.startswith(_XATTR)
    }
    return Entry(
        path=clean(path),
        mode=_TYPES[header.type]
        | (0o777 if header.issym() else stat.S_IMODE(header.mode & 0o7777)),
        uid=header.uid,
        gid=header.gid,
        mtime_ns=mtime_ns,
        size=header.size if header.isreg() else 0,
        target=target if header.issym() else b"",
        device=(header.devmajor, header.devminor) if header.ischr() or header.isblk() else (0, 0),
        xattrs=tuple(sorted(x for x in xattrs.items() if not x[0].startswith(HOST_XATTRS))),
        link=link,
    )


def _loses_acl(pax: Mapping[str, str]) -> bool:
    """Say whether an entry has an ACL only as text, which snapfs can't keep.

    The text has the user names of another machine. Only the extended attribute has their numbers.
    """
    # Without a mask, an access ACL only repeats the mode.
    return any(
        sign in pax.get(f"SCHILY.acl.{kind}", "") and f"{_XATTR}system.posix_acl_{kind}" not in pax
        for kind, sign in (("access", "mask:"), ("default", ":"))
    )


def _data(stream: ForwardReader, header: tarfile.TarInfo) -> Iterator[bytes | int]:
    stream.seek(header.offset_data)
    runs = cast("list[tuple[int, int]] | None", header.sparse)
    position = 0
    for offset, size in [(0, header.size)] if runs is None else runs:
        if not size:
            continue
        if not position <= offset < offset + size <= header.size:
            raise LayerError(f"{text.printable(header.name)} has a damaged map of its holes")
        if offset > position:
            yield offset - position
        position = offset
        for piece in stream.take(size):
            position += len(piece)
            yield bytes(piece)
        if position < offset + size:
            raise LayerError("it is truncated")
    if position < header.size:
        yield header.size - position


def _bytes(field: str) -> bytes:
    return field.encode("utf-8", "surrogateescape")
