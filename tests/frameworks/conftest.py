from importlib.metadata import distributions

from support import internals


def pytest_report_header():
    versions = [
        f"{each.name} {each.version}"
        for name in ("megatron-core", "torchtitan", "torch")
        for each in distributions(name=name)
    ]
    return ", ".join(versions)


def pytest_collection_modifyitems(config, items):
    if not internals.cuda_info().gpus:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
