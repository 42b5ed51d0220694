"""A workload that runs the set-up in its first argument, and then evaluates what it is asked.

Questions and answers are files in /dev/shm, which each replica has to itself. So any number of
replicas can run at once, with no ports.
"""

import os
import sys
import time

ASK, ANSWER = "/dev/shm/oracle-question", "/dev/shm/oracle-answer"

names = {}
exec("import ctypes, fcntl, mmap, os, socket, sqlite3, tempfile", names)
exec(sys.argv[1], names)
os.write(1, b"ready\n")
if os.getppid() == 0:  # Only in a replica. Anywhere else, /dev/shm is the host's.
    os.close(os.open("/dev/shm/oracle-ready", os.O_CREAT))
while True:
    if not os.path.exists(ASK):
        time.sleep(0.01)
        continue
    with open(ASK) as file:
        question = file.read()
    os.unlink(ASK)
    try:
        answer = eval(question, names)
    except Exception as error:
        answer = type(error).__name__
    with open(f"{ANSWER}.new", "w") as file:
        file.write(repr(answer))
    os.rename(f"{ANSWER}.new", ANSWER)
