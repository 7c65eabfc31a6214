"""scripts/layers.py, which `make lint` runs."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "layers.py"
SOUND = {
    "src/comm/a.h": '#include "core/b.h"',
    "src/device/a.cuh": "inline constexpr i32 kWidth = 16;",
    "python/ferry/errors.py": "",
    "python/ferry/_files.py": "",
    "python/ferry/exchange.py": "from ferry.errors import Error",
    "python/ferry/results.py": "from ferry.errors import Error",
}


@pytest.mark.command
@pytest.mark.parametrize(
    ("path", "text", "complaint"),
    [
        ("python/deep_ep/a.py", "from ferry.results import Route", ""),
        ("src/core/b.h", '#include "comm/a.h"', "core/b.h includes comm/a.h"),
        ("src/device/b.cuh", "namespace detail {\ninline constexpr i32 kWidth = 8;", "both define kWidth"),
        ("src/other/b.h", "", "other/b.h is in no layer"),
        ("python/ferry/hooks.py", "def f():\n    import ferry.exchange", "ferry.hooks imports ferry.exchange"),
        ("python/ferry/errors.py", "from ferry.results import Route", "in a cycle"),
        ("python/deep_ep/a.py", "from ferry._files import read", "not in INTERNAL_INTERFACE"),
    ],
)
def test_it_names_what_breaks_the_layers(tmp_path, path, text, complaint):
    for name, content in (SOUND | {path: text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    result = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True)
    assert result.returncode == bool(complaint), result.stderr
    assert complaint in result.stderr
