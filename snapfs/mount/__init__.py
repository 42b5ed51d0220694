"""Snapshots as a read-only filesystem.

The kernel's requests arrive on a `connection`. The request `loop` passes each to the `filesystem`,
which answers it from the reader. `wholestore` adds the NAME/TAG/ levels of a mount of a whole
store. For `snapfs mount`, `control` starts a `keeper`, which holds the connection and replaces its
`server` whenever that dies. A replica's supervisor serves its own mount through `embedded`.
A Kubernetes node's mount shows `images`, takes `orders`, and runs as part of the `host`.

`shared` lets the replicas of a snapshot use one connection, and `stream`, `dense` and `nearby` read
ahead for long reads, for mapped files and for small files.

Only `loop`, `shortcut` and the three filesystems import trio and pyfuse3, which load slowly.
"""
