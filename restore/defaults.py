"""Default timeouts of a replica. The command line shows them, so this module imports nothing."""

# Long enough for a cold start that compiles a model.
READY_TIMEOUT = 600.0
# Between SIGTERM and SIGKILL, as with `docker stop`.
STOP_GRACE = 10.0
