"""Each message gets its cause and its fix, alone, in a traceback and under a launcher."""

import json

import pytest
from diagnosis.cases import SAMPLES
from diagnosis.short_cases import SHORT_CASES, ShortCase

from abreast.diagnosis import Diagnosis, diagnose, sources
from abreast.diagnosis.catalogue import catalogue
from abreast.diagnosis.findings import matches
from abreast.diagnosis.gpu_memory import CONDITIONS
from abreast.diagnosis.reader import read

each_case = pytest.mark.parametrize("case", SHORT_CASES, ids=str)
HELD_BY_OTHERS = (
    "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 15.78 GiB total capacity; "
    "3.10 GiB already allocated; 9.00 MiB free; 3.20 GiB reserved in total by PyTorch)"
)


def raising(message, *frames):
    return ShortCase("", True, "", list(frames), [], [message])


@each_case
def test_a_message_gets_its_cause_and_fix(case):
    diagnosis = diagnose(case.under_torchrun())
    assert (diagnosis.cause, diagnosis.certain) == (case.cause, case.is_certain)
    assert case.words in " ".join([diagnosis.what, diagnosis.details, diagnosis.check, diagnosis.fix])
    assert diagnose("\n".join(diagnosis.lines())).cause == case.cause
    if case.error:
        alone = diagnose(case.log())
        assert (alone.cause, alone.what) == (case.cause, diagnosis.what)
        assert len(alone.lines()) <= 12
    if case.error and not case.frames and not case.printed:
        assert diagnose("\n".join(case.error)).cause == case.cause


@each_case
def test_no_answer_depends_on_the_order_of_the_causes(case):
    log = read([sources.of_text(case.under_torchrun())])
    for error in log.errors():
        assert len({finding.cause.id for finding in matches(error, log)}) <= 1


def test_each_rule_with_a_title_of_its_own_has_a_sample():
    logs = [case.under_torchrun() for case in SHORT_CASES] + [case.text for case in SAMPLES]
    logs += [raising(HELD_BY_OTHERS, f"model.py:{it}").under_torchrun() for it in ("forward", "load_file")]
    logs.append("2025-03-04 10:12:31 Pending - Training job waiting for capacity")
    titles = {
        rule.title for cause, rule in catalogue().rules if rule.title and cause.id != "python-exception"
    }
    untested = titles - {diagnose(log).what for log in logs}
    assert untested <= {"the ranks' weights have drifted apart"}  # abreast's own error; see tests/scripts


def test_rules_name_only_causes_and_conditions_that_exist():
    for cause, rule in catalogue().rules:
        assert {*rule.also} <= catalogue().causes.keys() - {cause.id}, cause.id
        assert rule.check or not rule.also, cause.id
        assert rule.when is None or rule.when in CONDITIONS, cause.id


def test_where_two_causes_fit_both_are_given_with_the_check():
    diagnosis = diagnose("RuntimeError: CUDA error: device-side assert triggered")
    content = json.loads(json.dumps(diagnosis.as_json()))
    assert content["alternatives"] == ["token-id-out-of-range", "label-out-of-range"]
    assert "on the CPU" in content["check"]
    assert Diagnosis.from_json(content) == diagnosis
    labels = [line[:13].strip() for line in diagnosis.lines()[1:]]
    assert [*filter(None, labels)][-3:] == ["or else", "check", "fix"]


def test_a_record_from_before_there_were_alternatives_is_still_read():
    diagnosis = Diagnosis.from_json({"cause": "hang", "what": "stuck", "fix": "Look."})
    assert (diagnosis.alternatives, diagnosis.check) == ([], "")


def test_a_full_gpu_0_is_blamed_on_the_jobs_own_ranks_only_if_another_rank_used_it():
    case = raising(HELD_BY_OTHERS, "transformers/modeling_utils.py:from_pretrained")
    assert diagnose(case.log("[rank3]: ")).what == "several ranks loaded their weights onto GPU 0"
    for first_of_its_node in ("", "[rank0]: ", "[rank8]: "):
        assert diagnose(case.log(first_of_its_node)).cause == "gpu-occupied"


def test_an_exceptions_words_on_a_plain_line_are_only_a_probable_cause():
    diagnosis = diagnose("step failed with Expected all tensors to be on the same device")
    assert (diagnosis.cause, diagnosis.certain) == ("tensors-on-different-devices", False)


def test_a_paste_that_ends_after_a_warning_gets_its_probable_cause():
    warning = "UserWarning: RTX 5090 with CUDA capability sm_120 is not compatible with the current PyTorch"
    warning += " installation.\n"
    diagnosis = diagnose(warning)
    assert (diagnosis.cause, diagnosis.certain) == ("gpu-arch-unsupported", False)
    assert diagnose(warning + "{'loss': 2.5, 'epoch': 0.1}").cause == "none"


def test_a_paste_that_ends_at_the_heading_of_a_traceback_shows_a_failure():
    assert diagnose("Warning: could not read it\nTraceback (most recent call last):").cause == "unknown"


def test_ranks_that_time_out_during_a_preparation_with_long_to_go_waited_for_it():
    log = (
        "Map:   7%|#   | 70000/990000 [02:10<31:00, 490.00 examples/s]\n[rank1]: Watchdog caught collective "
        "operation timeout: WorkNCCL(SeqNum=3, OpType=ALLREDUCE, NumelIn=1) ran for 600001 milliseconds"
    )
    assert diagnose(log).cause == "slow-main-process"


def test_a_named_error_later_in_a_chain_outranks_a_broad_one():
    first = raising("FileNotFoundError: [Errno 2] No such file or directory: 'out/a'", "peft/config.py:load")
    second = raising("ValueError: Can't find 'adapter_config.json' at 'out'")
    link = "\nDuring handling of the above exception, another exception occurred:\n\n"
    assert diagnose(first.log() + link + second.log()).cause == "adapter-not-found"


def test_an_import_error_that_a_library_survived_is_not_the_cause():
    caught = (
        "Could not load bitsandbytes native library\nTraceback (most recent call last):\n"
        '  File "/env/lib/python3.11/site-packages/bitsandbytes/cextension.py", line 85, in <module>\n'
        "    lib = get_native_library()\n"
        "OSError: /env/libbitsandbytes_cpu.so: cannot open shared object file: No such file or directory\n"
    )
    assert diagnose(caught + raising("KeyError: 'eval_loss'").log()).cause == "best-metric-missing"
