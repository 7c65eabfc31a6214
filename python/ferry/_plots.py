"""What the commands that draw share. Matplotlib is optional, and is imported only to draw."""

import importlib.util
import io
from pathlib import Path
from typing import Any

from ferry._files import write_atomically
from ferry.errors import InvalidValue, ResourceError

_KINDS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """For a command to call before it starts its work."""
    if path.suffix.lower() not in _KINDS:
        raise InvalidValue(f"--plot is {path}; end the name with one of {', '.join(_KINDS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ResourceError("--plot draws with Matplotlib, which is not installed; run `pip install matplotlib`")


def new_figure(title: str, width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def save_figure(figure: Any, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower())
    write_atomically(path, picture.getvalue())
