"""Containers: runc and gVisor as runtimes, on a lazy root filesystem under a writable overlay."""
