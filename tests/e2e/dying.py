"""The process that `test_kills` forks. It runs one command, and kills itself at a chosen write."""

import itertools
import os
import signal

import snapfs.chunker.floats
import snapfs.maintenance.collect
import snapfs.maintenance.copy
import snapfs.oci
from snapfs import Client


def call(moment, settings, verb, arguments, options):
    snapfs.publish.packer.PACK_BYTES = 2 << 20
    moments = itertools.count()

    def deadly(write):
        def wrapped(*arguments):
            for step in (lambda: write(*arguments), lambda: None):
                if next(moments) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                step()

        return wrapped

    os.replace, os.unlink = deadly(os.replace), deadly(os.unlink)
    getattr(Client(**settings), verb)(*arguments, **options)
