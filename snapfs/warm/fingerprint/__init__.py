"""What a warm snapshot was made from, so that a stale one is never restored.

A fingerprint has two halves. The worker's kind, the command and the rootfs are known before a
start, and say where to look. The code is known only once it has been loaded: it is listed in the
snapshot, by content, and compared with this worker's files.
"""
