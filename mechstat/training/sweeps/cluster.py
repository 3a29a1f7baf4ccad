"""Running a sweep's runs on Dask workers. Each trains on its own disk, and sends the finished folder back."""

from collections.abc import Generator, Mapping
from pathlib import Path

from mechstat.checkpoints.folder import DESCRIPTION
from mechstat.core.errors import MechstatError, require
from mechstat.core.files import write_atomically, writing
from mechstat.core.version import __version__
from mechstat.training.plan import Plan
from mechstat.training.run_folder import RunFolder
from mechstat.training.sweeps.pool import Outcome
from mechstat.training.sweeps.remote import train_remotely
from mechstat.training.sweeps.worker import Job, describe_failure, pack

_CONNECT_SECONDS = 30


def run_on_cluster(
    plans: Mapping[Path, Plan], address: str, threads: int | None, device: str | None
) -> Generator[Outcome, None, None]:
    """The scheduler gives a lost worker's run to another, which starts it again and ends the same."""
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise MechstatError("A Dask scheduler needs Dask. Install mechstat's `cluster` extra.") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MechstatError(f"Can't reach a Dask scheduler at {address}: {error}") from None
    with client:
        folders = {
            client.submit(train_remotely, pack(Job(plan, threads, device)), __version__, pure=False): folder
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
