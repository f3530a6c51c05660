"""Runs a recorded job at a terminal, disturbs it, and prints what the job then says.

python terminal.py interrupt|kill [LAUNCHER...]
"""

import os
import pty
import re
import signal
import sys

JOB = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("recorder", os.getppid(), "ready", flush=True)
signal.sigwait([signal.SIGINT])
print("interrupted", 2 if signal.sigtimedwait([signal.SIGINT], 0.5) else 1, "times")
sys.exit(7)
"""


def shown(terminal: int, pattern: str) -> re.Match[str]:
    text = ""
    while not (found := re.search(pattern, text)):
        text += os.read(terminal, 4096).decode()
    return found


pid, terminal = pty.fork()
if pid == 0:
    command = [*sys.argv[2:], os.environ["RECORD"], "--", "/usr/bin/python3", "-c", JOB]
    os.execvp(command[0], command)
recorder = int(shown(terminal, r"recorder (\d+) ready")[1])
if sys.argv[1] == "kill":
    os.kill(recorder, signal.SIGKILL)
    while os.path.exists(f"/proc/{recorder}"):
        pass
os.write(terminal, b"\x03")
said = shown(terminal, r"interrupted \d times")[0]
print(said, "and gave", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
