"""Checks that each folder of src/ includes only its own headers and those of the layers below it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom. The folders of one layer may not include one another.
LAYERS = (
    ("ferry",),  # the public headers, whose types all layers share
    ("core",),
    ("bootstrap", "memory", "protocol"),
    ("device",),
    ("transport",),
    ("comm",),
    ("ops/collectives", "ops/moe"),
)
HEIGHTS = {folder: height for height, folders in enumerate(LAYERS) for folder in folders}


def folder_of(path: str) -> str | None:
    return next((folder for folder in HEIGHTS if path.startswith(f"{folder}/")), None)


def complaints(source_root: Path) -> Iterator[str]:
    for source in sorted(path for path in source_root.rglob("*") if path.is_file()):
        name = source.relative_to(source_root).as_posix()
        if (own := folder_of(name)) is None:
            yield f"{name} is in no layer; add its folder to LAYERS"
            continue
        for header in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
            other = folder_of(header)
            if other is None or (other != own and HEIGHTS[other] >= HEIGHTS[own]):
                yield f"{name} includes {header}, which is not in a layer below {own}"


if __name__ == "__main__":
    sys.exit("\n".join(complaints(Path(sys.argv[1]))) or 0)
