"""Keeps replicas from sharing random numbers, and warns where it can't.

The work is done at the checkpoint. This module is loaded for every start, so it imports the rest of
the package only when that is needed.
"""

import logging
from functools import partial
from typing import cast

from snapfs.restore.description import Cloned, Generators
from snapfs.restore.dump import Dump
from snapfs.restore.replica import Replica
from snapfs.restore.source import Source
from snapfs.restore.step import Step

log = logging.getLogger(__name__)


class ReseedStep(Step):
    def begin(self, replica: Replica) -> None:
        description = replica.description
        if (
            replica.plan.is_restore
            and description.random is None
            and description.runtime != "runsc"
        ):
            from snapfs.restore.steps.reseed.source import MarkingSource

            replica.source = cast(Source, MarkingSource(replica.source))

    def describe(self, dump: Dump) -> None:
        from snapfs.restore.steps.reseed import libraries, marking, python
        from snapfs.restore.steps.reseed.memory import in_folder

        if dump.description.runtime == "runsc":
            state = Generators(marked=0, cloned=[Cloned(name="gvisor", file=None)])
        else:
            memory = in_folder(dump.images)
            generators = marking.mark(dump, memory)
            python_repeats = partial(python.repeats, dump.images, memory)
            cloned = libraries.find_cloned(dump.processes(), generators, python_repeats)
            state = Generators(marked=sum(map(len, generators.values())), cloned=cloned)
        dump.description.random = state

    def stored(self, dump: Dump) -> None:
        from snapfs.restore.steps.reseed.cloned import KINDS

        assert dump.description.random
        for cloned in dump.description.random.cloned:
            kind, file = KINDS[cloned.name], cloned.file
            log.warning("%s%s\n%s", kind.effect, f" It is in {file}." if file else "", kind.fix)
