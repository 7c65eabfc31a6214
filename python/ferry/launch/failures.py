"""One message for a command whose ranks fail, however many of them do."""

import contextlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from ferry.errors import Error, PeerLost, PeerRefused, PeerTimeout
from ferry.group import Group

FOLDER_VARIABLE = "FERRY_RUN_FOLDER"

_SECONDS_TO_AGREE = 5


class Failure(NamedTuple):
    """A cause sorts before its effects."""

    blames_a_peer: bool
    time: float
    message: str

    @classmethod
    def of(cls, error: Exception, rank: int | None) -> "Failure":
        message = str(error)
        if not isinstance(error, Error):
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = f"{type(error).__name__}: {message} (at {place.filename}:{place.lineno})"
            message = message if rank is None else f"rank {rank}: {message}"
        return cls(isinstance(error, PeerLost | PeerRefused | PeerTimeout), time.time(), message)


def say(message: str) -> None:
    if sys.stderr is not None:
        sys.stderr.write(f"ferry: {message}\n")  # one write, so that the ranks' lines do not mix


def be_a_rank(main: Callable[[], int | None]) -> NoReturn:
    """Runs one rank of a command, and leaves any error to the launcher."""
    rank = None
    try:
        rank = Group.from_env().rank
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        failure = Failure.of(error, rank)
    if folder := os.environ.get(FOLDER_VARIABLE):
        with contextlib.suppress(OSError):
            draft = Path(folder, str(os.getpid()))
            draft.write_text(json.dumps(failure))
            draft.rename(draft.with_suffix(".failure"))
            sys.exit(1)
    say(failure.message)
    sys.exit(1)


def first_failure(folder: Path) -> str | None:
    failures = [Failure(*json.loads(path.read_text())) for path in folder.glob("*.failure")]
    return min(failures).message if failures else None


def failure_to_report(error: Exception) -> Failure | None:
    """For the ranks of another launcher, which then exit. If all have failed, all but one get None."""
    # The job's own group may be in the middle of something else.
    os.environ.update(FERRY_JOB=f"{os.environ.get('FERRY_JOB', '')} failed", FERRY_TIMEOUT=str(_SECONDS_TO_AGREE))
    try:
        group = Group.from_env()
        own = Failure.of(error, group.rank)
        blames = group.all_gather(bytes([own.blames_a_peer]))
    except Error:
        return Failure.of(error, None)
    if blames.index(min(blames)) == group.rank:
        return own
    with contextlib.suppress(Error):
        group.all_gather(b"")  # ends when that rank has exited, as a launcher kills all at the first exit
    return None
