"""Print c/records.h, or the header given, as Rust. It must keep to plain structs and enums."""

import re
import sys
from pathlib import Path

TYPES = {"s32": "i32", "s64": "i64"}


def camel(name: str) -> str:
    return name.title().replace("_", "")


def struct(name: str, body: str) -> str:
    lines = [
        "#[repr(C)]",
        "#[derive(Debug, Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]",
        f"pub struct {camel(name)} {{",
    ]
    for nested, kind, names in re.findall(r"(struct )?(\w+) ([^;]+);", body):
        element = camel(kind) if nested else TYPES.get(kind, kind)
        for field, length in re.findall(r"(\w+)(?:\[(\w+)\])?", names):
            cast = "" if length.isdigit() else " as usize"
            lines.append(
                f"    pub {field}: {f'[{element}; {length}{cast}]' if length else element},"
            )
    return "\n".join([*lines, "}", f"map_value!({camel(name)});"])


def main() -> None:
    header = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "c/records.h"
    source = re.sub(r"//.*", "", header.read_text())
    print(f"// Generated from {header.name}, which describes each item, by generate.py.\n")
    for body in re.findall(r"enum \{(.*?)\};", source, re.DOTALL):
        for name, value in re.findall(r"(\w+) = ([^,]+)", body):
            print(f"pub const {name}: u32 = {value.strip()};")
    for name, body in re.findall(r"^struct (\w+) \{(.*?)\};", source, re.DOTALL | re.MULTILINE):
        print("\n" + struct(name, body))


if __name__ == "__main__":
    main()
