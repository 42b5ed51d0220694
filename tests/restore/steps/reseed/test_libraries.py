"""Which random generators are reported for the libraries that a real process has mapped."""

import struct
import subprocess
import sys

import pytest

from snapfs.restore.description import Cloned
from snapfs.restore.linux import processes
from snapfs.restore.steps.reseed import libraries
from snapfs.restore.steps.reseed.openssl import Generator

MAPS_IT = """
import ctypes, mmap, sys
with open(sys.argv[1], "rb") as file:
    code = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_WRITE | mmap.PROT_EXEC)
print(ctypes.addressof(ctypes.c_char.from_buffer(code)), flush=True)
sys.stdin.read()
"""


def cloned_in(path, recognized=False):
    command = sys.executable, "-S", "-c", MAPS_IT, path
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        generator = Generator(0, (int(child.stdout.readline()),))
        generators = {child.pid: [generator] * recognized}
        return libraries.find_cloned(processes.tree(child.pid), generators, lambda _: False)


def library(folder, constant):
    command = "gcc", "-shared", "-s", "-xc", "-", "-o", (path := folder / "lib a.so")
    subprocess.run(command, input=f'const char text[] = "{constant}";', text=True, check=True)
    return path


@pytest.mark.parametrize(
    ("constant", "names"),
    [
        ("OpenSSL 1.0.2k-fips  26 Jan 2017", ["old-openssl"]),
        ("OpenSSL 1.1.1c  28 May 2019", ["old-openssl"]),
        ("OpenSSL 1.1.1d  10 Sep 2019", []),
        ("OpenSSL 3.0.13+quic 30 Jan 2024", []),
        ("OpenSSL 99.0.0 1 Apr 2099", ["new-openssl"]),
        ("needs OpenSSL 1.0.2 or LibreSSL 2.7.0 at least", []),
        ("LibreSSL 4.1.0", ["libressl"]),
        ("OPENSSL_internal", ["boringssl"]),
    ],
)
def test_a_stripped_library_is_known_by_its_constants(tmp_path, constant, names):
    path = library(tmp_path, constant)
    assert cloned_in(path) == [Cloned(name=name, file=str(path)) for name in names]


def test_a_newer_openssl_whose_generators_were_recognized_is_not_named(tmp_path):
    assert cloned_in(library(tmp_path, "OpenSSL 99.0.0 1 Apr 2099"), recognized=True) == []


@pytest.mark.parametrize(
    ("offset", "value"),
    [
        (40, struct.pack("=Q", 2**64 - 1)),  # Where the section table is.
        (40, struct.pack("=Q", 2**40)),
        (60, struct.pack("=H", 2**16 - 1)),  # How many sections there are.
        (62, struct.pack("=H", 2**16 - 1)),  # Which of them holds the names.
    ],
)
def test_a_malformed_library_does_not_fail_the_checkpoint(tmp_path, offset, value):
    with open(path := library(tmp_path, "nothing"), "r+b") as file:
        file.seek(offset)
        file.write(value)
    assert cloned_in(path) == []
