"""A workload that changes its memory in every way that a pager must follow.

Each thread has an arena of its own, and a model of what it should hold. GET /shuffle/SEED runs
random operations on all arenas, and GET /check compares every remaining page with the model.
"""

import ctypes
import hashlib
import mmap
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

PAGE, PIECES, PIECE_PAGES, ARENAS, STEPS = 4096, 48, 64, 3, 60
MAYMOVE, FIXED, WIPEONFORK = 1, 2, 18
PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE
ZEROS = bytes(PAGE)

libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    function = libc[name]
    function.restype = ctypes.c_long if name in ("mmap", "mremap") else ctypes.c_int
    if (result := function(*map(ctypes.c_long, arguments))) == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def content(label):
    return hashlib.shake_128(label.encode()).digest(PAGE) if label else ZEROS


class Piece:
    """A run of pages within one mapping. The model holds a label for each, or None for zeros."""

    def __init__(self, address, labels):
        self.address, self.labels = address, labels

    @property
    def span(self):
        return self.address, len(self.labels) * PAGE

    def write(self, index, label):
        ctypes.memmove(self.address + index * PAGE, content(label), PAGE)
        self.labels[index] = label

    def check(self, indexes=None):
        for index in indexes or range(len(self.labels)):
            found = ctypes.string_at(self.address + index * PAGE, PAGE)
            if found != content(self.labels[index]):
                raise ValueError(
                    f"{self.labels[index]} is {'zeros' if found == ZEROS else 'wrong'}"
                )


class Arena:
    def __init__(self, name, pieces=PIECES):
        start = call("mmap", 0, pieces * PIECE_PAGES * PAGE, WRITABLE, PRIVATE, -1, 0)
        self.pieces = []
        for number in range(pieces):
            self.pieces.append(Piece(start + number * PIECE_PAGES * PAGE, [None] * PIECE_PAGES))
            for index in range(PIECE_PAGES if number % 7 != 6 else 0):
                self.pieces[-1].write(index, f"{name}/{number}/{index}")

    def shuffle(self, seed):
        chance = random.Random(seed)
        operations = [self.read, self.write, self.drop, self.move, self.protect] * 3
        for _ in range(STEPS):
            piece = chance.choice(self.pieces)
            first = chance.randrange(len(piece.labels))
            last = chance.randint(first + 1, len(piece.labels))
            chance.choice([*operations, self.unmap, self.fork])(piece, first, last)

    def check(self):
        for piece in self.pieces:
            piece.check()

    def read(self, piece, first, last):
        piece.check([first, last - 1])

    def write(self, piece, first, last):
        piece.write(first, f"{piece.labels[first]}+{last}")

    def drop(self, piece, first, last):
        call("madvise", piece.address + first * PAGE, (last - first) * PAGE, mmap.MADV_DONTNEED)
        piece.labels[first:last] = [None] * (last - first)

    def move(self, piece, first, _):
        """Move a piece onto a fresh mapping with mremap, and grow it by up to two pages."""
        piece.labels += [None] * (first % 3)
        size = len(piece.labels) * PAGE
        target = call("mmap", 0, size, 0, PRIVATE, -1, 0)
        old = size - first % 3 * PAGE
        piece.address = call("mremap", piece.address, old, size, MAYMOVE | FIXED, target)

    def protect(self, piece, first, last):
        span = piece.address + first * PAGE, (last - first) * PAGE
        call("mprotect", *span, mmap.PROT_READ)
        piece.check([first])
        call("mprotect", *span, WRITABLE)

    def unmap(self, piece, first, _):
        if first:
            call("munmap", piece.address + first * PAGE, (len(piece.labels) - first) * PAGE)
            del piece.labels[first:]

    def fork(self, piece, first, last):
        if not (child := os.fork()):
            try:
                self.drop(piece, first, last)
                self.move(piece, first, last)
                piece.check()
                self.pieces[first % len(self.pieces)].check()
                secret.labels = [None] * len(secret.labels)
                secret.check([first % PIECE_PAGES])
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            raise ValueError("a forked child saw a wrong page")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, text = 200, ""
        try:
            with ThreadPoolExecutor(ARENAS) as pool:
                if self.path.startswith("/shuffle/"):
                    list(
                        pool.map(Arena.shuffle, arenas, (f"{self.path}{n}" for n in range(ARENAS)))
                    )
                elif self.path == "/check":
                    list(pool.map(Arena.check, arenas))
                    secret.check()
        except (ValueError, OSError) as error:
            status, text = 500, str(error)
            print(text, flush=True)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


if __name__ == "__main__":
    arenas = [Arena(number) for number in range(ARENAS)]
    (secret,) = Arena("secret", 1).pieces
    call("madvise", *secret.span, WIPEONFORK)
    HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
