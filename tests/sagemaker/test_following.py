"""Following a job, and the commands that take its name."""

import io
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
from support.running import command

from abreast import JobError

from .stand_ins.user import TOKEN, write

pytestmark = pytest.mark.slow


@pytest.fixture
def job(aws, estimator):
    """A running job on two instances, named `job`, with a secret."""
    write({"train.py": ""})
    aws.run = lambda job: job.enter("InProgress", "Training")
    made = estimator(entry_point="train.py", instance_count=2, environment={"HF_TOKEN": TOKEN})
    made.fit(wait=False, job_name="job")
    return aws.jobs["job"]


@pytest.fixture
def no_retries(monkeypatch):
    """boto3's own would hide a fault from abreast, and wait."""
    from botocore.config import Config

    monkeypatch.setattr("abreast.sagemaker.account._CONFIG", Config(retries={"total_max_attempts": 1}))


def host_lines(text):
    return [line for line in text.splitlines() if line.startswith("[algo-")]


def test_every_line_shows_once_despite_late_streams_throttling_and_an_expired_token(
    aws, job, user, no_retries
):
    def throttle():
        aws.refuse("GetLogEvents", "ThrottlingException", times=2)
        aws.refuse("DescribeLogStreams", "ServiceUnavailableException", "", 503)

    aws.before["DescribeTrainingJob"] += [
        lambda: None,
        lambda: None,  # there is no log group yet
        lambda: aws.write_log("job/algo-1-100", "one", "two#011tabbed"),
        lambda: aws.write_log("job-2/algo-1-100", "another job's"),
        lambda: (aws.write_log("job/algo-2-101", "late"), throttle()),
        *[lambda: None] * 3,
        lambda: (
            aws.write_log("job/algo-1-100", "three"),
            aws.refuse("GetLogEvents", "InvalidParameterException"),
        ),
        lambda: job.enter("Completed"),
        lambda: aws.write_log("job/algo-2-101", "after the end"),
    ]
    assert user.types("logs", "job") == 0
    assert host_lines(user.out) == [
        *("[algo-1] one", "[algo-1] two\ttabbed", "[algo-2] late", "[algo-1] three", "[algo-2] after the end")
    ]
    assert aws.secrets() == []


def test_an_empty_page_is_not_the_end_and_streams_come_in_pages(aws, job, user):
    pages = [(["first"], "f/1"), ([], "f/2"), ([], "f/3"), (["second"], "f/4"), ([], "f/4")]
    for lines, token in pages:
        aws.answer(
            "GetLogEvents", {"events": [{"message": line} for line in lines], "nextForwardToken": token}
        )
    aws.answer("DescribeLogStreams", {"logStreams": [{"logStreamName": "job/algo-1-100"}], "nextToken": "on"})
    aws.answer("DescribeLogStreams", {"logStreams": [{"logStreamName": "job/algo-2-100"}]})
    aws.write_log("job/algo-2-100", "third")
    assert user.types("logs", "job", "--no_wait") == 0
    assert host_lines(user.out) == ["[algo-1] first", "[algo-1] second", "[algo-2] third"]


def test_without_the_right_to_read_logs_the_job_is_still_followed(aws, job, user):
    aws.refuse("DescribeLogStreams", "AccessDeniedException")
    job.enter("Completed")
    assert user.types("logs", "job") == 0
    assert "needs logs:DescribeLogStreams" in user.out


def test_losing_track_of_a_job_is_no_success(aws, job, user):
    aws.before["DescribeTrainingJob"].append(
        lambda: aws.refuse("DescribeTrainingJob", "AccessDeniedException")
    )
    assert user.types("logs", "job") == 1
    assert "may still be running" in user.err


@pytest.mark.parametrize(
    ("status", "stage", "reason", "message"),
    [
        ("Stopped", "Stopped", None, "stopped before it finished"),
        ("Stopped", "MaxRuntimeExceeded", None, "Raise max_run"),
        ("Stopped", "MaxWaitTimeExceeded", None, "Raise max_wait"),
        ("Failed", "Failed", "CapacityError: Unable to provision", "another instance type or region"),
        ("Failed", "Failed", "ClientError: Data download failed: AccessDenied", "the execution role"),
    ],
)
def test_a_job_that_did_not_complete_is_no_success(aws, user, estimator, status, stage, reason, message):
    write({"train.py": ""})
    aws.run = lambda job: job.enter(status, stage, **{"FailureReason": reason} if reason else {})
    with pytest.raises(JobError, match=message):
        estimator(entry_point="train.py").fit(job_name="job", logs=False)
    for verb in ("status", "download"):
        assert user.types(verb, "job") == 1
        assert message in user.err


def test_ctrl_c_detaches_and_leaves_the_job_running(aws, job):
    words = command("sagemaker", "logs", "job")
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        rest = process.stdout.read()
    assert "InProgress, Training" in first
    assert process.returncode == 130
    assert "job is still running" in rest
    assert "abreast sagemaker stop job --region us-east-1" in rest
    assert "Traceback" not in rest
    assert not job.stop_is_asked.is_set()
    assert aws.secrets()


def test_status_stop_and_download_of_a_running_job(aws, job, user):
    assert user.types("status", "job") == 0
    assert "InProgress, Training" in user.out
    assert user.types("download", "job") == 2
    assert "still running" in user.err
    assert user.types("stop", "job") == 0
    assert job.stop_is_asked.is_set()
    assert aws.secrets() == []
    assert user.types("stop", "job") == 0
    assert "already Stopping" in user.out


@pytest.mark.parametrize("verb", ["logs", "status", "stop", "download"])
def test_an_unknown_job_is_refused(user, verb):
    assert user.types(verb, "nothing", region="eu-west-1") == 2
    assert "no job nothing in eu-west-1" in user.err


def leave_model(aws, job, files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    aws.put(f"{job.request['OutputDataConfig']['S3OutputPath']}/job/output/model.tar.gz", packed.getvalue())


def test_download_keeps_to_its_folder_and_to_what_is_there(aws, job, user):
    job.enter("Completed")
    assert user.types("download", "job") == 1
    assert "must save its model under SM_MODEL_DIR" in user.err

    leave_model(aws, job, {"../outside": ""})
    assert user.types("download", "job") == 1
    assert not Path("outside").exists()

    leave_model(aws, job, {"config.json": ""})
    assert user.types("download", "job") == 0
    assert Path("job/config.json").exists()
    assert user.types("download", "job") == 2
    assert user.types("download", "job", "--overwrite_output_dir") == 0


def test_a_download_over_another_leaves_nothing_that_passes_for_its_own(aws, job, user):
    def download(files):
        leave_model(aws, job, files)
        return user.types("download", "job", "--overwrite_output_dir")

    def held():
        return {file.name: file.read_text() for file in Path("job").glob("[!.]*")}

    job.enter("Completed")
    adapter = {"adapter_config.json": "{}", "adapter_model.safetensors": "first"}
    whole, notes = {"config.json": "{}", "model.safetensors": "second"}, {"notes.txt": "mine"}
    run = adapter | {"run.json": '{"format_version": 2, "run": {}}', "summary.json": "{}"}
    assert download(run) == 0
    Path("job/notes.txt").write_text("mine")
    assert download({}) == 1
    assert held() == run | notes
    assert download(whole) == 0
    assert held() == whole | notes

    Path("job/adapter_config.json").write_text("{}")
    assert download(whole | {"model.safetensors": "third"}) == 2
    assert "holds an adapter that would be loaded with this model" in user.err
    assert held() == whole | notes | {"adapter_config.json": "{}"}
