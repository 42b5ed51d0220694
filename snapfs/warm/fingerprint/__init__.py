"""What a warm snapshot was made from, so that a stale one is never restored.

A fingerprint has two parts. The kind of worker, the command and the rootfs are known before a
start, and determine which snapshot to look for. The code is known only once the workload has loaded
it. So the snapshot lists its code files with their digests, and a later start compares them with
this worker's files.
"""
