"""How a chunk is stored: one byte that names the codec, then that codec's data."""

import threading

import zstandard

from snapfs.chunker.ids import Bytes

RAW, ZSTD, FLOATS = 0, 1, 2

# A chunk stays raw unless a codec saves this fraction of it, since decoding slows every reader.
MIN_SAVING = 0.03

# Below this size, looking for floats costs more than it can save.
MIN_FLOATS = 8 << 10


class CodecError(Exception):
    """Stored bytes don't decode to the expected size."""


class _Contexts(threading.local):
    """The zstd contexts of one thread, since threads can't use a context at the same time.

    Creating them is cheap, because zstd allocates a context's tables on first use.
    """

    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()
        self.general = zstandard.ZstdCompressor(level=3)
        # For bytes that look random. This level still finds long repeats, and is fast otherwise.
        self.quick = zstandard.ZstdCompressor(level=-1)
        # For the exponents of floats. They gain from entropy coding, while LZ matches only cost
        # space and time. These are the parameters with which zstd finds the fewest matches.
        self.entropy = zstandard.ZstdCompressor(
            compression_params=zstandard.ZstdCompressionParameters(
                strategy=zstandard.STRATEGY_FAST, hash_log=6, chain_log=6, search_log=1, min_match=7
            )
        )


_contexts = _Contexts()


def encode(data: Bytes) -> bytes:
    """Return the stored form, in the codec that suits this chunk."""
    parts = _compress(data)
    worthwhile = sum(map(len, parts)) < len(data) * (1 - MIN_SAVING)
    return b"".join(parts if worthwhile else [bytes([RAW]), data])


def decode(stored: Bytes, size: int) -> Bytes:
    """Return a chunk's `size` plain bytes. Never allocates more, whatever `stored` claims."""
    view = memoryview(stored)
    codec = view[0] if view else None
    if codec == RAW and len(view) == size + 1:
        return view[1:]
    if codec == ZSTD:
        return _decompress(view[1:], size)
    if codec == FLOATS and len(view) > 3 and view[1] in (2, 4) and view[2] < view[1] <= size:
        from snapfs.chunker import floats

        layout = floats.FloatLayout(width=view[1], skip=view[2])
        count = layout.count(size)
        frame = 3 + size - count
        return floats.join(view[3:frame], _decompress(view[frame:], count), layout)
    raise CodecError("its codec is unknown or doesn't fit its size")


def _compress(data: Bytes) -> list[Bytes]:
    compressor = _contexts.general
    if len(data) >= MIN_FLOATS:
        from snapfs.chunker import floats

        entropies = floats.entropies(data)
        if layout := floats.layout(entropies):
            rest, top = floats.split(data, layout)
            return [bytes([FLOATS, *layout]), *rest, _contexts.entropy.compress(top)]
        if min(entropies) > floats.NOISE:
            compressor = _contexts.quick
    return [bytes([ZSTD]), compressor.compress(data)]


def _decompress(frame: memoryview, size: int) -> bytes:
    try:
        # zstd allocates the size that the frame declares, and fails unless the content has exactly
        # that size. So checking the declared size first bounds the allocation.
        if zstandard.frame_content_size(frame) == size:
            return _contexts.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise CodecError(f"zstd can't decode it ({error})") from error
    raise CodecError("its zstd frame declares another size")
