"""A workload that runs the Python code which a test gives it, as a process or in a container.

Its first argument is a folder, and its second is code that it runs at the start. At each SIGUSR1 it
evaluates the file `question` in that folder, and writes the result to `answer`.
"""

import ctypes
import os
import signal
import sys

folder, setup = sys.argv[1:]
names = {"libc": ctypes.CDLL(None, use_errno=True), "folder": folder}
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.chdir(folder)
exec(f"import ctypes, fcntl, os, socket, struct\nfrom socket import *\n{setup}", names)
os.mkdir("ready")
while signal.sigwait([signal.SIGUSR1]):
    with open("question") as question:
        code = question.read()
    try:
        result = eval(code, names)
    except OSError as error:
        result = type(error).__name__
    with open("answer.new", "w") as answer:
        answer.write(repr(result))
    os.rename("answer.new", "answer")
