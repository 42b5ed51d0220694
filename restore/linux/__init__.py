"""Linux itself: system calls, processes, namespaces, cgroups and the guard process."""
