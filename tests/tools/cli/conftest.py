import json
import sys
from typing import NamedTuple

import pytest

from kernelgen._tools.cli.main import main


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder. Unless `code` is None, it must end with that."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, *more, code=0):
        try:
            ended = main([*line.split(), *more])
        except SystemExit as error:
            ended = error.code
        done = Done(ended, *capsys.readouterr())
        assert code in (None, ended), done
        assert "Traceback" not in done.err or "--traceback" in line
        return done

    return run


@pytest.fixture
def refused(cli):
    """Checks that a command fails with one message, which has these words."""

    def check(line, words, code=2):
        done = cli(line, code=code)
        assert not done.out and done.err.count("kernelgen: error: ") == 1 and words in done.err, done

    return check
