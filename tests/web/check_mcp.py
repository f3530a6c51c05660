"""Usage: check_mcp.py ANALYZER. Drives the MCP server with the official Python client."""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import snapshots
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

ANALYZER = sys.argv[1]
PINNED = Path(__file__).resolve().parents[2] / "corpus/h100/pinned_segments.ingcap"
COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


class Tools:
    def __init__(self, session: ClientSession) -> None:
        self.session = session

    async def text(self, tool: str, fails: bool = False, **arguments: Any) -> str:
        result: Any = await self.session.call_tool(tool, arguments)
        assert result.is_error == fails, (tool, arguments, result)
        return str(result.content[0].text)

    async def ask(self, tool: str, **arguments: Any) -> Any:
        return json.loads(await self.text(tool, **arguments))


@asynccontextmanager
async def serve(*arguments: object) -> AsyncIterator[Tools]:
    server = StdioServerParameters(command=ANALYZER, args=["mcp", *map(str, arguments)])
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        yield Tools(session)


async def answers_as_the_command_line_does(tools: Tools) -> None:
    listed = {tool.name: tool for tool in (await tools.session.list_tools()).tools}
    assert set(listed) >= {"explain", "callers", "layout", "simulate", "run_sql", "schema"}
    assert {"since", "pid", "device"} <= set(listed["explain"].input_schema["properties"])

    expected = json.loads(subprocess.check_output([ANALYZER, "explain", PINNED, "--json"]))
    report = await tools.ask("explain", stacks=True)
    assert (report["verdict"], report["findings"]) == (expected["verdict"], expected["findings"])
    pid = expected["allocators"][0]["pid"]
    (top,) = (await tools.ask("callers", by="peak", top=1, pid=pid))["tensors"]
    assert "frozen_base" in [frame["function"] for frame in top["stack"]]
    layout = await tools.ask("layout", at="oom", segments=2)
    assert layout["layouts"][0]["failed_request_bytes"] == 6 << 30
    assert len(layout["layouts"][0]["segments"]) == layout["truncated"]["segments"]["kept"] == 2
    runs = (await tools.ask("simulate", conf=["", "expandable_segments:True"]))["runs"]
    outcomes = {run["conf"]: run["outcome"] for run in runs}
    assert outcomes == {"": "fails", "expandable_segments:True": "fits"}
    assert "CREATE TABLE allocations" in await tools.text("schema")
    rows = (await tools.ask("run_sql", query="SELECT COUNT(*) FROM allocations"))["rows"]
    assert rows == [[expected["allocators"][0]["allocations"]]]


async def refuses(tools: Tools, folder: Path) -> None:
    other = folder / "other.db"
    for query in (
        "DELETE FROM events",
        "CREATE TABLE t (x)",
        f"ATTACH '{other}' AS other",
        f"VACUUM INTO '{other}'",
        f"SELECT load_extension('{other}')",
        f"SELECT readfile('{other}')",
        "PRAGMA writable_schema = 1",
    ):
        await tools.text("run_sql", fails=True, query=query)
    assert not other.exists()
    assert "expected oom" in await tools.text("layout", fails=True, at="noon")
    assert "nonsense" in await tools.text("simulate", fails=True, conf=["nonsense:1"])
    assert "no process" in await tools.text("explain", fails=True, pid=1)
    assert "pidd" in await tools.text("explain", fails=True, pidd=1)
    endless = await tools.ask("run_sql", query=COUNTING + "SELECT i FROM n", limit=10**9)
    assert endless["truncated"] and len(endless["rows"]) == 1000


async def follows_a_folder(tools: Tools, folder: Path) -> None:
    assert "no capture" in await tools.text("explain", fails=True)
    whole = PINNED.read_bytes()
    (folder / "before.ingcap").write_bytes(whole[:-1])
    assert [each["finished"] for each in (await tools.ask("inputs"))["inputs"]] == [False]
    with (folder / "before.ingcap").open("ab") as file:
        file.write(whole[-1:])
    shutil.copy(PINNED.with_suffix(".expandable.ingcap"), folder / "after.ingcap")
    assert [each["finished"] for each in (await tools.ask("inputs"))["inputs"]] == [True, True]

    diff = await tools.ask("diff", before="before.ingcap", after="after.ingcap")
    assert (diff["resolved"], diff["warnings"]) == (["fragmentation"], [])
    assert (await tools.ask("explain", input="after.ingcap"))["verdict"]["status"] != "oom"
    assert "after.ingcap" in await tools.text("diff", fails=True)
    assert "no input is named" in await tools.text("explain", fails=True, input=str(PINNED))

    shutil.copy(PINNED.with_name("healthy.ingcap"), folder)
    steps = await tools.ask("steps", input="healthy.ingcap", last=2)
    assert [step["kind"] for step in steps["steps"]] == ["training"] * 2
    assert {"parameters", "optimizer"} <= {row["category"] for row in steps["categories"]}

    command = [ANALYZER, "plan", str(folder / "healthy.ingcap"), "--sizes", "8", "--at", "16"]
    expected = json.loads(subprocess.check_output([*command, "--json"]))
    plan = await tools.ask("plan", inputs=["healthy.ingcap"], sizes=[8], at=16)
    assert plan == {**expected, "warnings": []}
    assert "checkpointing" in await tools.text("plan", fails=True, change=["hope"])


async def main(folder: Path) -> None:
    async with serve(PINNED) as tools:
        await answers_as_the_command_line_does(tools)
        await refuses(tools, folder)
    (folder / "runs").mkdir()
    async with serve(folder / "runs", "--timeout", "5m") as tools:
        await follows_a_folder(tools, folder / "runs")
    async with serve(PINNED, "--timeout", "200ms") as tools:
        query = COUNTING + "SELECT MAX(i) FROM n"
        assert "out of time" in await tools.text("run_sql", fails=True, query=query)
        assert "CREATE TABLE" in await tools.text("schema")

    crowd = snapshots.write(folder / "crowd.pickle", snapshots.HOSTILE, 30, 5, devices=64)
    async with serve(crowd, "--timeout", "5m") as tools:
        for tool in ("explain", "callers", "layout", "simulate"):
            text = await tools.text(tool)
            assert len(text) < 66_000 and not {"\x1b", "\u202e"} & set(text), tool
        assert (await tools.ask("explain"))["truncated"]["allocators"] == {"kept": 4, "of": 64}
        rows = (await tools.ask("run_sql", query="SELECT DISTINCT function FROM frames"))["rows"]
        assert set(snapshots.HOSTILE) <= {name for (name,) in rows}
    print("MCP: every tool answers, within its bounds")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name)))
