"""A containerd snapshotter whose layers come from the store where it has them.

containerd calls each layer, and each container's files, a snapshot. Here they are all *layers*,
since a snapshot is what the store holds. A layer is *local*, with its files in a folder, or *lazy*:
a snapshot of that layer and all below it, flattened, which the node's mount shows.

`rpc` takes containerd's calls to `calls`, which decides. `layers` keeps the records and folders.
`lookups` asks the `mount` what the store has, and `publishing` stores what it lacked, in a
`publisher` process. `repulls` gives up a lazy image that can't serve a pod, and `metrics` counts.
"""
