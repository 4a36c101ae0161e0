import sys
import types

import pytest
from support.notices import with_notices

from abreast.cli import main
from abreast.options import resolve


@pytest.fixture
def training(monkeypatch):
    """Stands in for `abreast.run`, and keeps what the command hands to it."""
    module = types.ModuleType("abreast.run")
    module.run_training = lambda *request: setattr(module, "request", request)
    monkeypatch.setitem(sys.modules, "abreast.run", module)
    return module


@pytest.fixture
def from_command_line(training):
    def run(*arguments):
        assert main(["train", *map(str, arguments)]) == 0
        return with_notices(resolve, *training.request[0])

    return run
