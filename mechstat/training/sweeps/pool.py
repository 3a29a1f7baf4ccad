"""Running a sweep's runs in processes on this machine."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from mechstat.core.devices import pick_device
from mechstat.training.plan import Plan
from mechstat.training.sweeps.worker import Job, pack

#: A run's folder, and what went wrong or else "".
Outcome = tuple[Path, str]


class _Running(NamedTuple):
    folder: Path
    process: "subprocess.Popen[bytes]"
    log: Path


def cores() -> int:
    """Those that this process may use, which under a batch system are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_pool(
    plans: Mapping[Path, Plan], workers: int | None, threads: int | None, device: str | None
) -> Generator[Outcome, None, None]:
    """Each run has a process of its own, so that a crash costs no other run.

    `concurrent.futures` would fail them all with the first, and would import the user's script again.
    """
    chosen = pick_device(device)
    devices = [str(chosen)]
    if chosen.type == "cuda" and chosen.index is None:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    default_workers = max(1, cores() // (threads or 1)) if chosen.type == "cpu" else len(devices)
    workers = min(workers or default_workers, len(plans))
    threads = threads or max(1, cores() // workers)

    waiting, slots = list(plans), dict[int, _Running]()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            while waiting or slots:
                for slot in range(workers):
                    if slot not in slots and waiting:
                        folder = waiting.pop(0)
                        job = Job(plans[folder], threads, devices[slot % len(devices)])
                        slots[slot] = _start(job, folder, Path(scratch) / str(slot))
                time.sleep(0.05)
                for slot in [slot for slot, run in slots.items() if run.process.poll() is not None]:
                    run = slots.pop(slot)
                    yield run.folder, _failure(run)
        finally:
            for run in slots.values():
                run.process.terminate()
                run.process.wait()


def _start(job: Job, folder: Path, scratch: Path) -> _Running:
    scratch.write_bytes(pack(job))
    # The child finds modules where we do, so that a task from the user's own package unpickles.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": str(job.threads)}
    # -P keeps a file in the current folder, such as a random.py, from shadowing a module that we import.
    command = [sys.executable, "-P", "-m", "mechstat.training.sweeps.worker", str(folder)]
    with scratch.open("rb") as stdin, scratch.with_suffix(".log").open("wb") as stderr:
        process = subprocess.Popen(command, stdin=stdin, stderr=stderr, env=environment)
    return _Running(folder, process, scratch.with_suffix(".log"))


def _failure(run: _Running) -> str:
    code = run.process.returncode
    if code < 0:
        return f"Its process was killed by signal {-code}."
    last_line = run.log.read_text(errors="replace").strip().rpartition("\n")[2]
    return "" if code == 0 else last_line or f"Its process exited with code {code}."
