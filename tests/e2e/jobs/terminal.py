"""Presses Ctrl-C at a recorded job's terminal, and prints what the job then says."""

import os
import pty
import re

JOB = """
import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
print("interrupted", 2 if signal.sigtimedwait([signal.SIGINT], 0.5) else 1, "times")
"""

pid, terminal = pty.fork()
if pid == 0:
    os.execl(os.environ["RECORD"], "ingero-record", "--", "/usr/bin/python3", "-c", JOB)
shown = ""
while "ready" not in shown:
    shown += os.read(terminal, 4096).decode()
os.write(terminal, b"\x03")
while not (found := re.search(r"interrupted \d times", shown)):
    shown += os.read(terminal, 4096).decode()
assert os.waitpid(pid, 0)[1] == 0
print(found[0])
