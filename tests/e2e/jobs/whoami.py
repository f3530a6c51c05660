"""Tells everything about itself that the recorder must not change."""

import os
import re
import sys
from pathlib import Path

from fake import alloc, tell

alloc(4242)
status = Path("/proc/self/status").read_text()
identity = re.findall(r"^(?:Uid|Gid|Groups|CapPrm|CapEff|CapAmb|SigBlk):.*", status, re.MULTILINE)
# The shell sets these for each command.
environment = sorted(item for item in os.environ.items() if item[0] not in ("_", "SHLVL"))
files = [path.name for path in Path("/proc/self/fd").iterdir() if "anon" in str(path.resolve())]
tell([sys.prefix, identity, environment, files])
