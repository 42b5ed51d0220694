"""Giving a replica the cgroups for --memory and --cpus, which its runtime then starts it in."""

from snapfs.restore.linux import cgroups
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step


class LimitsStep(Step):
    def begin(self, replica: Replica) -> None:
        plan = replica.plan
        if not (plan.memory or plan.cpus):
            return
        from snapfs.restore.linux import limits  # A start without limits doesn't need it.

        replica.limits = made = limits.plan(cgroups.name_for(replica.id), plan.memory, plan.cpus)
        # The folders are noted before they exist, so that `stop` finds them after any crash.
        replica.entry.notes.cgroups = list(made.roots)
        replica.save()
        made.create()
        if made.memory_folder:
            replica.oom.follow_limit(made.memory_folder, plan.memory)

    def stopped(self, entry: RegistryEntry) -> None:
        cgroups.remove(entry.notes.cgroups)
