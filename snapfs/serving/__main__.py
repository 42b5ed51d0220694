"""`python -m snapfs.serving FILE NAME` loads NAME from FILE, and waits for a port from snapfs."""

import os
import sys

from snapfs.app import _hooks, _listener
from snapfs.serving.server import serve
from snapfs.serving.target import TargetError

try:
    serve(*sys.argv[1:])
except (TargetError, SyntaxError, ModuleNotFoundError) as error:
    print(error if isinstance(error, TargetError) else _hooks.explain(error), file=sys.stderr)
    sys.exit(os.EX_CONFIG)  # This status tells snapfs that a second start would fail too.
except _listener.SetupError:
    sys.exit("a server can't start without its hooks.")  # The listener has printed the cause.
except Exception as error:
    sys.exit(_hooks.explain(error))
