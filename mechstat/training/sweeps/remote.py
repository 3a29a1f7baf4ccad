"""What a Dask worker runs. The scheduler imports this file too, so torch waits inside the function."""

import tempfile
import threading
from pathlib import Path

from mechstat.core.errors import MechstatError, require
from mechstat.core.version import __version__

# Torch's thread count belongs to the process, so a worker takes its runs one at a time.
_ONE_RUN = threading.Lock()


def train_remotely(packed: bytes, version: str) -> dict[str, bytes]:
    """Train on this worker's own disk, and return the finished folder's files by relative path."""
    require(version == __version__, f"A worker has mechstat {__version__}, not {version}. Install the same on all.")
    with _ONE_RUN:
        from distributed import get_worker

        from mechstat.training.run_folder import LOCK
        from mechstat.training.sweeps.pool import cores
        from mechstat.training.sweeps.worker import carry_out, describe_failure

        worker = get_worker()
        with tempfile.TemporaryDirectory(dir=worker.local_directory) as scratch:
            try:
                carry_out(packed, Path(scratch), default_threads=min(worker.state.nthreads, cores()))
            except Exception as error:
                # As text, because a user's own exception may not survive the trip back.
                raise MechstatError(describe_failure(error)) from None
            files = (path for path in Path(scratch).rglob("*") if path.is_file() and path.name != LOCK)
            return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}
