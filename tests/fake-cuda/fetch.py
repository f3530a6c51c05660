#!/usr/bin/env python3
"""Take PyTorch's allocator libraries and their headers out of a torch wheel.

    fetch.py VERSION FOLDER     fills FOLDER with lib/, include/ and version.py
    fetch.py --newest           prints the newest version on the index

The wheel is over 500 MB and the parts we need are about 3 MB, so it is read through HTTP range
requests. The index is the one pip is configured for.
"""

from __future__ import annotations

import html
import io
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path
from typing import IO, Any

WANTED = re.compile(
    r"torch/(version\.py|lib/libc10(_cuda)?\.so|include/(c10|torch/headeronly)/.*\.h)"
)
TIMEOUT_S = 120


class RemoteFile(io.RawIOBase):
    """A seekable view of a URL whose server honours range requests."""

    def __init__(self, url: str, size: int) -> None:
        self.url, self.size, self.position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = (0, self.position, self.size)[whence] + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        end = min(self.position + len(buffer), self.size)
        if end <= self.position:
            return 0
        with get(self.url, f"{self.position}-{end - 1}") as response:
            data = response.read()
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def get(url: str, byte_range: str | None = None) -> Any:
    headers = {"Range": f"bytes={byte_range}"} if byte_range else {}
    return urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=TIMEOUT_S)


def index_url() -> str:
    """pip prints its effective index, after every config file and variable, in its help."""
    command = [sys.executable, "-m", "pip", "download", "--help"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.search(r"--index-url.*?\(default(.*?)\)", text, re.DOTALL)
    if not found:
        sys.exit("cannot tell which index pip uses")
    return "".join(found[1].split()).rstrip("/")


def wheels() -> dict[str, str]:
    """The URL of one Linux wheel for each released version. Any Python's wheel will do."""
    page = f"{index_url()}/torch/"
    with get(page) as response:
        links = re.findall(r'href="([^"]+)"', response.read().decode())
    name = re.compile(rf"torch-(\d+\.\d+\.\d+)-[^/]*linux[^/]*{platform.machine()}\.whl")
    return {
        found[1]: urllib.parse.urljoin(page, html.unescape(link))
        for link in links
        if (found := name.search(link))
    }


def open_wheel(url: str) -> IO[bytes]:
    with get(url, "0-0") as response:
        if response.status == 206:
            size = int(response.headers["Content-Range"].rpartition("/")[2])
            return io.BufferedReader(RemoteFile(url, size), buffer_size=1 << 20)
        whole = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        shutil.copyfileobj(response, whole)
        return whole


def fetch(version: str, folder: Path) -> None:
    url = wheels().get(version)
    if url is None:
        sys.exit(f"the index has no Linux wheel of torch {version}")
    with open_wheel(url) as file, zipfile.ZipFile(file) as wheel:
        for member in sorted(wheel.infolist(), key=lambda member: member.header_offset):
            if WANTED.fullmatch(member.filename) and ".." not in member.filename:
                target = folder / member.filename.removeprefix("torch/")
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(wheel.read(member))


if __name__ == "__main__":
    if sys.argv[1:] == ["--newest"]:
        print(max(wheels(), key=lambda version: [int(part) for part in version.split(".")]))
    elif len(sys.argv) == 3:
        fetch(sys.argv[1], Path(sys.argv[2]))
    else:
        sys.exit(__doc__)
