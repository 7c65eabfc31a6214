"""What `ferry bench` and the other benchmarks read alike."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ferry import _native
from ferry._hardware import ranks_on_a_gpu

Seed = Annotated[int, typer.Option(min=0, help="The random seed for the routing and the rows.")]
Baseline = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        file_okay=False,
        help="Also time the deep_ep package in this folder, which may be DeepEP's or Ferry's.",
    ),
]


def numbers(given: str, option: str) -> list[int]:
    words = given.replace(",", " ").split()
    if not words or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise typer.BadParameter(f"{given!r} is not a list of positive numbers, such as 16,8,4", param_hint=option)
    return list(dict.fromkeys(map(int, words)))


def check_topk(topk: int, experts: int) -> None:
    if topk > experts:
        raise typer.BadParameter(f"a token cannot choose {topk} of {experts} experts", param_hint="--topk")


def sm_budgets(sms: str, ranks: int, on_gpu: bool) -> list[int]:
    wanted = numbers(sms, "--sms")
    if not on_gpu:
        return []
    if (limit := "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") in os.environ:
        raise typer.BadParameter(f"{limit} would leave the ranks fewer SMs than this; unset it", param_hint="--sms")
    # Ferry would clamp a larger budget, and the table would then name the wrong one.
    most = _native.most_sms(_native.cuda_info().gpus[0].sms, ranks_on_a_gpu(ranks))
    return sorted({min(each, most) for each in wanted}, reverse=True)


def baseline_folder(given: Path) -> str:
    for folder in (given.resolve(), given.resolve().parent):
        if (folder / "deep_ep" / "__init__.py").is_file() and given.resolve() in (folder, folder / "deep_ep"):
            return str(folder)
    raise typer.BadParameter(
        f"{given} holds no deep_ep/__init__.py; name the folder where it was built", param_hint="--peer"
    )


def sharing_notes(ranks: int, on_gpu: bool) -> list[str]:
    if on_gpu and ranks_on_a_gpu(ranks) > 1:
        return ["The ranks shared a GPU, so these figures show the kernels' efficiency, not a link's speed."]
    return []
