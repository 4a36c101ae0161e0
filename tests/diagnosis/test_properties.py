"""How a log was collected never changes the verdict. Each log seeds its own random changes."""

import itertools
import json
import random
import re

import pytest
from diagnosis.cases import CAPTURED, SAMPLES, verdict_on
from diagnosis.short_cases import SHORT_CASES

from abreast.diagnosis import diagnose
from abreast.diagnosis.catalogue import catalogue
from abreast.errors import printable

pytestmark = pytest.mark.slow

each_log = pytest.mark.parametrize("case", SAMPLES + CAPTURED, ids=str)
RANK = re.compile(r"\[rank(\d+)\]: ?")

LAUNCHERS = {
    "mpirun": "[1,{}]<stderr>:",
    "SageMaker": "[1,mpirank:{},algo-1]<stdout>:",
    "Horovod": "[{}]<stderr>:",
    "srun": " {}: ",
    "torchrun --tee": "[default{}]:",
}
COLLECTORS = {
    "Kubernetes": lambda line: f"2025-03-04T10:12:31.123456789Z {line}",
    "containerd": lambda line: f"2025-03-04T10:12:31.123456789Z stderr F {line}",
    "CloudWatch": lambda line: f"1741083151101\t#033[34m{line}#033[0m#015",
    "compose": lambda line: f"trainer-1  | {line}",
    "pdsh": lambda line: f"gpu07: {line}",
    "Ray": lambda line: f"\x1b[36m(TorchTrainer pid=912, ip=10.0.1.6)\x1b[0m {line}",
    "colour": lambda line: re.sub(r"\w+Error", "\x1b[1;31m\\g<0>\x1b[0m", line),
    "forum": lambda line: "> " + re.sub(r'"([^"]*)"', "\u201c\\1\u201d", line).replace("_", "\\_"),
    "no indentation": str.lstrip,
    "Windows": lambda line: f"{line}\r",
    "JSON": lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"}),
    "line numbers": lambda line: f"[8074] {line}",
    "scheduler": lambda line: f"[2025-03-04T10:12:31.106313Z] fa01b9df || {line}",
    "logging": lambda line: f"2025-03-04 10:12:31,123 - INFO - {line}",
    "Airflow": lambda line: f"[2025-03-04, 10:12:31 UTC] {{subprocess.py:93}} INFO - {line}",
    "logfmt": lambda line: f"time=2025-03-04T10:12:31Z level=info msg={json.dumps(line)}",
    "Google Cloud": lambda line: json.dumps({"severity": "ERROR", "jsonPayload": {"message": line}}),
    "CSV export": lambda line: '1741083151101,"{}"'.format(line.replace('"', '""')),
}
STACKING = ["Kubernetes", "compose", "pdsh", "Ray", "CloudWatch"]


def changed(text, change):
    return "\n".join(map(change, text.split("\n")))


def tagged(text, tag, keep_own):
    return re.sub(f"(?m)^{RANK.pattern}", lambda own: tag.format(own[1]) + own[0] * keep_own, text)


def interleaved(text, chance):
    """Wherever ranks write one after another, they now write at once."""
    lines = []
    for is_ranks, run in itertools.groupby(text.split("\n"), key=lambda line: bool(RANK.search(line))):
        streams, turns = {}, []
        for line in run:
            turns.append(RANK.search(line)[1] if is_ranks else None)
            streams.setdefault(turns[-1], []).append(line)
        chance.shuffle(turns)
        lines += [streams[rank].pop(0) for rank in turns]
    return "\n".join(lines)


def with_bars(text, chance):
    def change(line):
        done = chance.randrange(100)
        bar = f"\r{done:3}%|{'█' * (done // 10):10}| {done}/100 [00:{done // 2:02}<00:09,  2.01it/s]"
        glued = [f"{bar}{line}"] * line.startswith(("[", "Traceback"))
        return chance.choice([line, line, f"{bar * 3}\r{line}", f"{bar}\n{line}", *glued])

    return changed(text, change)


@each_log
def test_collectors_change_nothing(case):
    verdicts = {name: verdict_on(changed(case.text, change)) for name, change in COLLECTORS.items()}
    assert verdicts == dict.fromkeys(COLLECTORS, (case.cause, case.rank))


@pytest.mark.parametrize("case", CAPTURED, ids=str)
def test_a_terminals_wrapping_changes_nothing(case):
    for width in (80, 120):
        text = changed(case.text, lambda line: "\n".join(re.findall(f".{{1,{width}}}", line)))  # noqa: B023
        assert verdict_on(text) == (case.cause, case.rank), width


@pytest.mark.parametrize(
    ("later", "cause"),
    [("", "sagemaker-capacity"), ("2025-03-04 10:40:02 Downloading - Downloading input data\n", "none")],
)
def test_a_job_that_waits_for_capacity_is_told_so_until_it_starts(later, cause):
    waiting = "2025-03-04 10:12:31 Pending - Training job waiting for capacity......\n"
    assert (
        diagnose(f"2025-03-04 10:12:02 Starting - Starting the training job\n{waiting}{later}").cause == cause
    )


@pytest.mark.parametrize("keep_own", [True, False], ids=["stacked", "in place"])
@each_log
def test_launchers_tags_change_nothing(case, keep_own):
    verdicts = {name: verdict_on(tagged(case.text, tag, keep_own)) for name, tag in LAUNCHERS.items()}
    assert verdicts == dict.fromkeys(LAUNCHERS, (case.cause, case.rank))


@pytest.mark.parametrize("change", [interleaved, with_bars])
@each_log
def test_interleaving_and_progress_bars_change_nothing(case, change):
    for seed in range(5):
        text = change(case.text, random.Random(f"{case} {seed}"))
        assert verdict_on(text) == (case.cause, case.rank), text


@each_log
def test_all_of_them_together_change_nothing(case):
    for seed in range(3):
        chance = random.Random(f"{case} {seed}")
        text = tagged(interleaved(case.text, chance), chance.choice(list(LAUNCHERS.values())), keep_own=True)
        text = with_bars(text, chance)
        for name in chance.sample(STACKING, 2):
            text = changed(text, COLLECTORS[name])
        assert verdict_on(text) == (case.cause, case.rank), text


@pytest.mark.parametrize("case", SHORT_CASES, ids=str)
def test_collectors_change_no_messages_cause(case):
    for name in random.Random(str(case)).sample([*STACKING, "JSON", "forum", "no indentation"], 2):
        assert diagnose(changed(case.under_torchrun(), COLLECTORS[name])).cause == case.cause, name


def noise(chance):
    start = chance.choice(
        [b"", b"", b"\x1f\x8b\x08", b"\xff\xfe", b"\xfe\xff", b"\xff\xfe\0\0", b'{"log": "']
    )
    return start + chance.randbytes(chance.randrange(2000))


def wreckage(chance):
    """Random bytes hardly get past the prefixes; scraps of real logs do."""
    scraps = []
    for case in chance.choices(SAMPLES + CAPTURED, k=8):
        content = case.path.read_bytes()
        start = chance.randrange(len(content))
        scrap = content[start : start + chance.randrange(600)]
        if chance.random() < 0.2:
            scrap = re.sub(rb"\d+", lambda _: b"9" * chance.choice([0, 1, 30, 5000]), scrap, count=3)
        scraps += [scrap, chance.choice([b"", b"\n", b"\r", b"\\ud800", b"\x1b", chance.randbytes(3)])]
    return b"".join(scraps)


@pytest.mark.parametrize("make", [noise, wreckage])
def test_any_bytes_get_a_printable_answer(make):
    for seed in range(400):
        diagnosis = diagnose(make(random.Random(seed)))
        shown = "\n".join(diagnosis.lines())
        assert diagnosis.cause in catalogue().causes, seed
        assert shown == printable(shown), seed
