"""`snapfs-runc`: runc, except that `create` restores a snapshot if one fits."""
