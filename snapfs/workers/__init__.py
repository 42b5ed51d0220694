"""Worker processes, which move bulk bytes on all cores for the one process that decides.

The GIL holds one Python process to a few hundred MB/s, however many threads it has. So the deciding
process plans jobs of several MiB, and workers do them. Bytes cross in shared memory.

    pool     The deciding process's end: it starts workers, and hands each job to the least busy.
    handles  That end's handles to the fork server and to each worker.
    process  The other end: the fork server, and the workers that it forks.
    job      What a job is, and the messages of both ends.
    arena    The shared memory.
"""
