import itertools
import json

import pytest

from ferry.cli import app


@pytest.fixture
def file(tmp_path):
    """Writes text, bytes or a value as JSON to a new file."""
    numbers = itertools.count()

    def write(content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path = tmp_path / f"data{next(numbers)}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def run(capfd):
    """Runs a command in this process, which is quicker."""

    def printed_by(command):
        assert not app(command.split(), standalone_mode=False)
        return capfd.readouterr().out

    return printed_by
