"""What abreast logs reaches the user once, by whichever way logging is configured."""

import io
import logging
import sys
import threading
from types import SimpleNamespace

import pytest

from abreast.notices import ON_EVERY_RANK, collected, kept_by, logger, muted, shown_by


def test_a_notice_goes_to_stderr_without_secrets_or_control_characters(capsys, caplog):
    logger.warning(f"100%s of \x1b[2J hf_{'a' * 30}")
    assert capsys.readouterr() == ("", "abreast: 100%s of \\x1b[2J hf_***\n")
    assert caplog.messages == ["100%s of \\x1b[2J hf_***"]


@pytest.mark.parametrize("name", ["", "abreast"])
@pytest.mark.parametrize(("level", "printed"), [("INFO", "told\n"), ("ERROR", "abreast: told\n")])
def test_a_handler_of_the_users_takes_over_what_it_prints(capsys, monkeypatch, name, level, printed):
    handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(level)
    monkeypatch.setattr(logging.getLogger(name), "handlers", [handler])
    with kept_by((kept := []).append):
        logger.warning("told")
    assert (capsys.readouterr().err, kept) == (printed, ["told"])


def test_a_handler_on_the_original_stderr_counts_after_that_is_replaced(capsys, monkeypatch):
    monkeypatch.setattr(sys, "__stderr__", original := io.StringIO())
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(original)])
    logger.warning("told")
    assert (original.getvalue(), capsys.readouterr().err) == ("told\n", "")


def test_the_level_of_the_package_silences_it(capsys, caplog):
    with caplog.at_level(logging.ERROR, "abreast"):
        logger.warning("told")
    assert not capsys.readouterr().err


def test_other_threads_are_heard_while_one_holds_its_notices_back():
    shown, kept = [], []
    with shown_by(shown.append), kept_by(kept.append):
        with collected() as held:
            logger.warning("held")
            with muted():
                logger.warning("dropped")
            thread = threading.Thread(target=logger.warning, args=["from a thread"])
            thread.start()
            thread.join()
        logger.info("status")
    assert (held, shown, kept) == (["held"], ["from a thread", "status"], ["from a thread"])


def test_only_rank_0_is_heard(monkeypatch, caplog):
    second = SimpleNamespace(is_initialized=lambda: True, get_rank=lambda: 1)
    monkeypatch.setitem(sys.modules, "torch.distributed", second)
    logger.warning("of all ranks")
    logger.warning("of this node", extra=ON_EVERY_RANK)
    assert caplog.messages == ["of this node"]
