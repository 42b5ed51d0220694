"""`snapfs-runc`: runc, except that `create` restores a snapshot if one fits.

The script `snapfs-runc` passes every other command on, and starts `main` for this one. `create`
computes the container's `key`, and launches a supervisor that tries `restoring`. If that fails, it
has runc create the container, and launches a supervisor that takes its snapshot, in `cold`. Both
supervisors leave once they have nothing more to do, and the container runs on under its engine.
"""
