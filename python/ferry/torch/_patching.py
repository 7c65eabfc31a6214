"""Wraps functions of other libraries where they have no hook."""

import functools
from collections.abc import Callable
from typing import Any

import wrapt

Original = Callable[..., Any]

_installers: list[Callable[[], None]] = []


def installer(install: Callable[[], None]) -> None:
    """It runs when the first module with sharded experts is made, so that an import alone changes nothing."""
    _installers.append(install)


def install_patches() -> None:
    while _installers:
        _installers[0]()
        del _installers[0]


def patch(owner: Any, name: str, wrapper: Original) -> None:
    """`wrapper` takes the original first. It becomes a plain function, which the compiler can trace."""
    if (original := getattr(owner, name, None)) is None:
        raise ImportError(f"ferry.torch needs {owner.__name__}.{name}, which this version lacks; upgrade Ferry")

    @functools.wraps(original)
    def patched(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, staticmethod(patched) if isinstance(vars(owner)[name], staticmethod) else patched)


def patch_on_import(module: str, path: str, wrapper: Original) -> None:
    """Now, if `module` has been imported. `path` is a function's name, or a class's and a method's."""
    owner, _, name = path.rpartition(".")

    def apply(imported: Any) -> None:
        # A version without the class cannot go wrong through it.
        if found := getattr(imported, owner, None) if owner else imported:
            patch(found, name, wrapper)

    wrapt.register_post_import_hook(apply, module)
