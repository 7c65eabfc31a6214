"""Runs clang-tidy on the sources of a CMake build tree, or on those named: tidy.py BUILD [SOURCE...]."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("bindings", "examples", "src", "tests")

# Compiled only where there is no nvcc or no UCX, so a whole build has no command for them.
STAND_INS = ROOT / "src/backends/no_cuda.cc", ROOT / "src/network/no_ucx.cc"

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


def is_clean(source: Path, command: str) -> bool:
    tidy = ["clang-tidy", "--quiet", str(source), "--", *clang_flags(command, source)]
    result = subprocess.run(tidy, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def main(build: Path, chosen: list[Path]) -> int:
    entries = json.loads((build / "compile_commands.json").read_text())
    # Of a source that is compiled twice, the kernels for several nodes have all the code.
    entries.sort(key=lambda entry: "FERRY_ACROSS_NODES" in entry["command"])
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    commands = dict.fromkeys(STAND_INS, commands[ROOT / "src/core/system.cc"]) | commands
    sources = chosen or [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.c[cu]")]
    if unbuilt := [str(source) for source in sources if source not in commands]:
        sys.exit(f"{build} does not compile these, so they cannot be checked (is nvcc on PATH?): {' '.join(unbuilt)}")
    # The slowest first, so that no core idles at the end.
    sources.sort(key=lambda source: source.stat().st_size, reverse=True)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(is_clean, sources, [commands[source] for source in sources]))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return 0 if clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]]))
