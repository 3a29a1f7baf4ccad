"""Running a sweep's runs on Dask workers. Each trains on its own disk, and sends the finished folder back."""

import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from mechstat.checkpoints.folder import DESCRIPTION
from mechstat.core.errors import MechstatError, require
from mechstat.core.files import write_atomically, writing
from mechstat.training.pool import Outcome, cores
from mechstat.training.reading import Plan
from mechstat.training.run_folder import LOCK, RunFolder
from mechstat.training.worker import Job, carry_out, describe_failure, pack

# Torch's thread count belongs to the process, so a worker takes its runs one at a time.
_ONE_RUN = threading.Lock()


def run_on_cluster(
    plans: Mapping[Path, Plan], address: str, threads: int | None, device: str | None
) -> Iterator[Outcome]:
    """The scheduler gives a lost worker's run to another, which starts it again and ends the same."""
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise MechstatError("A Dask scheduler needs Dask. Install mechstat's `cluster` extra.") from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MechstatError(f"Can't reach a Dask scheduler at {address}: {error}") from None
    with client:
        folders = {
            client.submit(_train_remotely, pack(Job(plan, threads, device)), pure=False): folder
            for folder, plan in plans.items()
        }
        for future in as_completed(list(folders), loop=client.loop):
            folder = folders.pop(future)
            try:
                _receive(future.result(), RunFolder(folder, plans[folder].describe()))
            except Exception as error:
                yield folder, describe_failure(error)
            else:
                yield folder, ""
            future.release()


def _train_remotely(packed: bytes) -> dict[str, bytes]:
    from distributed import get_worker

    worker = get_worker()
    with _ONE_RUN, tempfile.TemporaryDirectory(dir=worker.local_directory) as scratch:
        carry_out(packed, Path(scratch), default_threads=min(worker.state.nthreads, cores()))
        files = (path for path in Path(scratch).rglob("*") if path.is_file() and path.name != LOCK)
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}


def _receive(files: Mapping[str, bytes], folder: RunFolder) -> None:
    with folder.claimed():
        if folder.finished:
            return
        # Descriptions go last, and the run's own last of all, since they are what marks a folder as whole.
        for name in sorted(files, key=lambda name: (name.endswith(DESCRIPTION), name == DESCRIPTION)):
            path = folder.path / name
            require(path.resolve().is_relative_to(folder.path.resolve()), f"A worker sent the stray file {name}.")
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, files[name])
        folder.drop_state()
