"""Turns bytes into chunks: their boundaries, ids and codecs. This package does no I/O.

Reading needs only `ids` and `codec`. `boundaries` and `floats` load heavier libraries.
"""
