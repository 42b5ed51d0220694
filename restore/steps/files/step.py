"""Where a plain process's files are noted in a checkpoint, and checked in a restore."""

from snapfs.restore.dump import Dump
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step
from snapfs.restore.steps.files import needed


class FilesStep(Step):
    def check(self, replica: Replica) -> None:
        if replica.plan.is_restore and (process := replica.description.process):
            needed.check_mapped(process.mapped or ())

    def describe(self, dump: Dump) -> None:
        if dump.description.runtime == "criu" and (process := dump.description.process):
            process.mapped = needed.note_mapped(dump)
