"""Runs clang-tidy on the sources of a CMake build tree, or on those named: tidy.py BUILD [SOURCE...]."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("bindings", "examples", "src", "tests")

# Compiled only where there is no nvcc or no UCX, so a whole build has no command for them.
STAND_INS = ROOT / "src/comm/no_cuda.cc", ROOT / "src/transport/net/no_ucx.cc"

# The rest of a command is for one compiler only, or changes nothing that clang-tidy looks at.
PREPROCESSOR_FLAG = re.compile(r"-(D|I|isystem)")


def clang_flags(command: str, source: Path) -> list[str]:
    compiler, *words = shlex.split(re.sub(r"-isystem[ =]", "-isystem", command))
    flags = ["-std=c++20", *filter(PREPROCESSOR_FLAG.match, words)]
    if source.suffix != ".cu":
        return flags
    toolkit = Path(compiler).resolve().parents[1]
    # The device pass for sm_90 sees the bulk copies as well as the host code.
    flags += ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90", "-nocudalib", "-Wno-unknown-cuda-version"]
    # That pass is not told the toolkit's version, and would look for the launch call of CUDA 9.
    flags += ["-Xclang", "-target-sdk-version=12.5"]
    return [*flags, f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl"]


def sources_in(compiled: Path) -> list[Path]:
    """CMake's unity sources stand for those that they include."""
    names = re.findall(r'#include "(.+)"', compiled.read_text()) if compiled.parent.name == "Unity" else [compiled]
    return [Path(name).resolve() for name in names]


def in_units(sources: list[Path], commands: dict[Path, str]) -> list[list[Path]]:
    """Headers take most of the time, so the sources of a layer that have the same flags are read as one."""
    units: dict[tuple[Path | str, ...], list[Path]] = defaultdict(list)
    for source in sorted(sources):
        alone = source in STAND_INS or source.suffix == ".cu"
        layer = Path(*source.relative_to(ROOT).parent.parts[:2])
        units[(source if alone else layer, *clang_flags(commands[source], source))].append(source)
    # The slowest first, so that no core idles at the end.
    return sorted(units.values(), key=lambda unit: sum(source.stat().st_size for source in unit), reverse=True)


def is_clean(unit: list[Path], command: str) -> bool:
    # The analyzer follows an included source only from a file with such a name.
    with tempfile.NamedTemporaryFile("w", prefix="UnifiedSource", suffix=".cc") as unified:
        unified.writelines(f'#include "{source}"  // NOLINT(bugprone-suspicious-include)\n' for source in unit)
        unified.flush()
        config = ROOT / (".clang-tidy-cuda" if unit[0].suffix == ".cu" else ".clang-tidy")
        target = [f"--config-file={config}", unified.name if len(unit) > 1 else str(unit[0])]
        tidy = ["clang-tidy", "--quiet", *target, "--", *clang_flags(command, unit[0])]
        result = subprocess.run(tidy, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def main(build: Path, chosen: list[Path]) -> int:
    entries = json.loads((build / "compile_commands.json").read_text())
    # Of a source that is compiled twice, the kernels for several nodes have all the code.
    entries.sort(key=lambda entry: "FERRY_ACROSS_NODES" in entry["command"])
    commands = {source: entry["command"] for entry in entries for source in sources_in(Path(entry["file"]))}
    commands = dict.fromkeys(STAND_INS, commands[ROOT / "src/core/system.cc"]) | commands
    sources = chosen or [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.c[cu]")]
    if unbuilt := [str(source) for source in sources if source not in commands]:
        sys.exit(f"{build} does not compile these, so they cannot be checked (is nvcc on PATH?): {' '.join(unbuilt)}")

    units = in_units(sources, commands)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(is_clean, units, [commands[unit[0]] for unit in units]))
    print(f"clang-tidy: {clean} of {len(units)} units, with {len(sources)} files, are clean")
    return 0 if clean == len(units) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]]))
