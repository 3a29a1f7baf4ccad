import sys

import pytest
from small import quicken

import mechstat
from mechstat.cli import main


@pytest.fixture(scope="session")
def run_command():
    """In this process, so that the fits are quick."""

    def run(arguments, folder):
        with pytest.MonkeyPatch.context() as patch:
            quicken(patch)
            patch.chdir(folder)
            patch.setattr(sys, "excepthook", sys.excepthook)  # Typer installs its own
            patch.setattr(sys, "argv", list(map(str, arguments)))
            with pytest.raises(SystemExit, match="0"):
                main()

    return run


@pytest.fixture(scope="session")
def two_models(tmp_path_factory, run_command):
    """Made by the command, with absolute paths, as its author's shell may have expanded them."""
    folder, model = tmp_path_factory.mktemp("two"), mechstat.load("induction")
    names = [folder / "a-long-name-for-seed-0", folder / "a-long-name-for-seed-1"]
    mechstat.save(model, names[0])
    model.W_U.data *= 0.5
    mechstat.save(model, names[1])
    run_command(["mechstat", "report", *names, "--set", "length=8", "-n", "64", "-o", folder / "page.html"], folder)
    return folder / "page.html"
