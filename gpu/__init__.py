"""The CUDA checkpoint API: moving a process's GPU state into its own memory, and back.

`checkpoint` is the state machine. It reaches the driver through `driver`, whose child process runs
`calls` and `nvml`. `footprint` reads a process's open devices and mappings from /proc. `devices`
matches the GPUs that a snapshot used with the GPUs of this worker.

Weights and scratch memory go around that API. `blocks` borrows them from a process, and `copier`
moves them, through a child process that runs `copies`.
"""
