"""`run` and `serve`: restore the snapshot that fits, or else start cold and make it.

`start` is the entry point. It looks the snapshot up with `find`, and launches a supervisor. For a
cold start, `cold` gives that supervisor one more step, which adds a fingerprint to the snapshot.
"""
