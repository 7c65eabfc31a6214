"""What the commands that read loads and write files share."""

import enum
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from ferry._plots import check_plot
from ferry.balance.axes import LAYERS, LAYERS_FIRST, ONE_LAYER, STEPS, TOKENS_FIRST
from ferry.errors import InvalidValue


class DecimalMark(str, enum.Enum):
    POINT = "point"
    COMMA = "comma"


class AxisOrder(str, enum.Enum):
    LOADS = LAYERS
    STEPS_OF_LOADS = STEPS
    IDS = ONE_LAYER
    IDS_BY_TOKEN = TOKENS_FIRST
    IDS_BY_LAYER = LAYERS_FIRST

    def __str__(self) -> str:
        return self.value


Axes = Annotated[
    AxisOrder | None,
    typer.Option(metavar="AXES", help=f"What the axes are, if the file leaves a doubt: {' or '.join(AxisOrder)}."),
]
Column = Annotated[str | None, typer.Option(help="The column, member or array to read, if there are several.")]
Decimal = Annotated[
    DecimalMark | None, typer.Option(case_sensitive=False, help="The file's decimal mark, if 1,234 leaves a doubt.")
]
Transpose = Annotated[
    bool, typer.Option("--transpose", help="The loads have a row for each expert, and do not say so.")
]
Plot = Annotated[
    Path | None,
    typer.Option(help="Draw the results in this .png, .svg or .pdf file. Needs Matplotlib."),
]


def check_outputs(outputs: dict[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuses, before any work is done, what could not be written or would destroy another file of the command."""
    others = [path for path in inputs if path]
    for option, path in outputs.items():
        if path is None:
            continue
        if option == "--plot":
            check_plot(path)
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            raise InvalidValue(f"{option} is {path}; name a file in a folder that exists")
        if any(_is_same(path, other) for other in others):
            raise InvalidValue(f"{option} is {path}, which would overwrite a file that this command uses; name another")
        others.append(path)


def _is_same(one: Path, other: Path) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return one.samefile(other)
    return os.path.realpath(one) == os.path.realpath(other)
