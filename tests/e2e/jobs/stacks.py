"""Allocates from frames of every kind, and tells the stack that Python itself sees for each."""

from __future__ import annotations

import asyncio
import ctypes
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from fake import lib, tell, wait

sizes = iter(range(1000, 100_000))
code_addresses = set()
engine = ctypes.CDLL("./libengine.so")


def frames() -> list[tuple[str, int, str]]:
    frame: FrameType | None = sys._getframe(1)
    found = []
    while frame:
        code = frame.f_code
        found.append((code.co_filename, frame.f_lineno, getattr(code, "co_qualname", code.co_name)))
        frame = frame.f_back
    return found


def mark() -> int:
    size = next(sizes)
    tell([size, frames(), lib.torch_alloc(size, 0)])
    return size


def recurse(depth: int) -> int:
    return recurse(depth - 1) if depth else mark()


def generator() -> Iterator[int]:
    yield mark()
    for _ in range(2):
        yield mark()


class Module:
    def __init__(self) -> None:
        mark()

    def __call__(self) -> None:
        try:
            raise ValueError
        except ValueError:
            mark()
        finally:
            sorted(
                [1, 2],
                key=lambda _: mark(),
            )


async def coroutine() -> None:
    await asyncio.sleep(0)
    mark()


def _engine_run_backward() -> None:
    size = next(sizes)
    tell([size, frames(), engine.run(lib.torch_alloc, size, None)])


def backward() -> None:
    """The engine's thread calls a hook, whose frames come before those of this thread."""
    hook = ctypes.CFUNCTYPE(None)(call_hook)
    (caller.extend(frames()), engine.run(None, 0, hook))  # type: ignore[func-returns-value]


def call_hook() -> None:
    size = next(sizes)
    tell([size, frames() + caller, lib.torch_alloc(size, 0)])


caller: list[tuple[str, int, str]] = []
mark()
recurse(100)
list(generator())
# Often enough for the interpreter to specialise the calls.
for _ in range(20):
    Module()()
asyncio.run(coroutine())
for _ in range(3):
    worker = threading.Thread(target=mark)
    worker.start()
    worker.join()
for name in ("größe", "размер", "𝓈ize"):
    exec(compile(f"def {name}(): mark()\n{name}()", f"/{name}/{'long/' * 200}.py", "exec"))
exec(compile("x = len(str(1))\n" * 3000 + "mark()", "long_module.py", "exec"))

# Each code object is freed before the next, of the same size, takes its address.
for number in range(50):
    code = compile("\n" * number + "mark()", f"generated_{number}.py", "exec")
    code_addresses.add(id(code))
    exec(code)
    del code
assert len(code_addresses) < 50

_engine_run_backward()
backward()
# With no thread in backward(), nobody is blamed.
size = next(sizes)
tell([size, [], engine.run(lib.torch_alloc, size, None)])
# The longest paths are read from this process after the event.
wait()
