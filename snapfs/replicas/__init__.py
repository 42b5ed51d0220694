"""Replicas and checkpoints: where `restore`, which knows no storage, meets stores and settings.

A start goes through `launch` in the caller, and then through `main` and `supervisor` in the new
process. `messages` has all that these processes say to each other.
"""
