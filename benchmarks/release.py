"""This checkout against a release, timed in turns. Run it on a quiet machine.

Name some of `step`, `run`, `patches`, `explaining`, `report` and `tests` to run only those. Each version lives in a
process of its own, which waits while the other works.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from timing import ratio, times

RELEASE = "f257dfb"
ROOT = Path(__file__).parents[1]
EXPLAINED = ("mean-shift", "markov-1-3", "regression-5-10")
#: For each group, the jobs of `release_jobs.py` with their arguments, and the number of rounds.
GROUPS = {
    "step": ([("steps", name) for name in ("mean-shift", "mean-shift-quick", "markov-1-3")], 7),
    "run": ([("run", "mean-shift-quick", str(seed)) for seed in range(3)], 1),
    "patches": ([("patches", "mean-shift")], 7),
    "explaining": ([("explaining", name) for name in EXPLAINED], 3),
    "report": ([("report", "mean-shift")], 3),
    "tests": ([("tests",)], 1),
}


class Version:
    def __init__(self, checkout: Path) -> None:
        command = [sys.executable, str(Path(__file__).with_name("release_jobs.py"))]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        #: What the last job said of its answer.
        self.answer: Any = None
        self.run("warm_up")

    def run(self, *job: str) -> None:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(job), file=self._process.stdin, flush=True)
        self.answer = json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


@contextmanager
def versions() -> Iterator[dict[str, Version]]:
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "release.tar")
        subprocess.run(["git", "archive", RELEASE, "-o", archive], cwd=ROOT, check=True)
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="tar")
        both = {"release": Version(Path(folder)), "now": Version(ROOT)}
        yield both
        for version in both.values():
            version.close()


if __name__ == "__main__":
    with versions() as both:
        for jobs, rounds in (GROUPS[name] for name in sys.argv[1:] or GROUPS):
            for job in jobs:
                rivals = {name: partial(version.run, *job) for name, version in both.items()}
                seconds = times(rivals, rounds, warm_up=rounds > 3)
                print(*job, f"is faster by {ratio(seconds['release'], seconds['now'])}")
                for name, version in both.items():
                    if job[0] == "run":
                        version.run("distance")
                    print(f"  {name:<8}{median(seconds[name]):7.2f} s  {version.answer or ''}", flush=True)
