"""The implementations of `Runtime`: plain processes, runc and gVisor."""
