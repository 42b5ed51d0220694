"""Keys, encryption and signatures. This package knows nothing of stores.

`cryptography` takes a few milliseconds to load, so `cipher` and `signatures` are imported
only where a key is set.
"""
