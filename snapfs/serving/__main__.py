"""`python -m snapfs.serving FILE NAME`: load it, then wait for snapfs to name a port."""

import sys

from snapfs.app import _hooks, _listener
from snapfs.serving.server import serve
from snapfs.serving.target import TargetError

try:
    serve(*sys.argv[1:])
except (TargetError, _listener.SetupError) as error:
    sys.exit(str(error))
except Exception as error:
    sys.exit(_hooks.explain(error))
