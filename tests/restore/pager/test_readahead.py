import random

from snapfs.restore.pager.readahead import AREA, BLOCK, Density

CHUNK = 256 << 10


def guesses(density, faults, stored=CHUNK):
    return [
        span for at, first in faults for span in density.note(at, CHUNK, stored, scattered=first)
    ]


def test_a_sparsely_used_heap_gets_nothing_more():
    regions = random.Random(1).sample(range(1024), 64)
    faults = [((region << 20) + n * CHUNK, n == 0) for region in regions for n in range(5)]
    assert guesses(Density(AREA), faults) == []
    pages = random.Random(1).sample(range(0, AREA, 4096), 200)
    assert guesses(Density(AREA), [(at, True) for at in pages]) == []


def test_scattered_faults_bring_their_block_once():
    faults = [(BLOCK + n * 2 * CHUNK, True) for n in range(10)]
    assert guesses(Density(AREA), faults) == [(BLOCK, BLOCK)]


def test_a_block_that_compresses_comes_after_two_faults_and_never_one():
    faults = [(BLOCK, True), (BLOCK + 4 * CHUNK, True)]
    assert guesses(Density(AREA), faults) == []
    assert guesses(Density(AREA), faults, stored=CHUNK // 5) == [(BLOCK, BLOCK)]
    assert guesses(Density(AREA), faults[:1], stored=1) == []


def test_heavy_use_brings_its_area_once_and_no_other():
    faults = [(AREA + at, False) for at in range(0, AREA // 2, CHUNK)]
    assert guesses(Density(10 * AREA), faults) == [(AREA, AREA)]
