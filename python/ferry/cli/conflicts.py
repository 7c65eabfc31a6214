"""Whether `import deep_ep` gives Ferry's package. Installers let two distributions overwrite each other's files."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import shlex
from pathlib import Path

_OWN = "ferry-ep"
_PACKAGES = ("deep_ep", "deep_ep_cpp", "hybrid_ep_cpp")
_REINSTALL = "`pip install --force-reinstall --no-deps` on Ferry's wheel or checkout"


def _files(distribution: importlib.metadata.Distribution) -> list[str]:
    # `Distribution.files` leaves out those that are gone.
    return [line for line in (distribution.read_text("RECORD") or "").splitlines() if _package_of(line) in _PACKAGES]


def _package_of(record: str) -> str:
    return record.partition("/")[0].partition(".")[0]


def _is_intact(distribution: importlib.metadata.Distribution, record: str) -> bool:
    name, checksum, _ = record.rsplit(",", 2)
    if not checksum.startswith("sha256="):
        return True
    path = Path(str(distribution.locate_file(name)))
    digest = hashlib.sha256(path.read_bytes()).digest() if path.is_file() else b""
    return checksum == "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")


def deep_ep_problem() -> str | None:
    """What is wrong, with its remedy. Imports nothing, since another `deep_ep` may need a GPU for that."""
    conflicts, is_damaged = set(), False
    for distribution in importlib.metadata.distributions():
        records, name = _files(distribution), distribution.name or ""
        if name.lower().replace("_", "-") == _OWN:
            is_damaged |= not all(_is_intact(distribution, record) for record in records)
        elif records:
            conflicts.add(name)
    if conflicts:
        names = " ".join(map(shlex.quote, sorted(conflicts)))
        return f"{names} installs deep_ep too; run `pip uninstall -y {names}`, and then {_REINSTALL}"
    spec = importlib.util.find_spec("deep_ep")
    if is_damaged or spec is None or spec.origin is None:
        return f"another installation has changed or removed Ferry's files; run {_REINSTALL}"
    folder = Path(spec.origin).parent
    if not (folder / "_buffer_runtime.py").is_file():
        return f"{folder} is imported in place of Ferry's; take it off PYTHONPATH, or uninstall what put it there"
    return None
