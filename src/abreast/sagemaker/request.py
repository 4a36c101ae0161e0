"""Builds the CreateTrainingJob request, and checks it against the API's limits.

boto3 checks types and minima. The maxima, patterns and choices are only in its model of the API.
"""

import functools
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import botocore.session
import regex
from botocore.validate import ParamValidator

from abreast.sagemaker.container.job_spec import ENTRYPOINT
from abreast.sagemaker.job_context import JobContext
from abreast.sagemaker.job_options import JobOptions

_LONGEST_NAME = 63

_OPTIONS_BY_FIELD = {
    "TrainingJobName": "job_name",
    "RoleArn": "role",
    "TrainingImage": "image_uri",
    "MetricDefinitions": "metric_definitions",
    "Environment": "environment",
    "InputDataConfig": "channels",
    "KeepAlivePeriodInSeconds": "keep_alive_period_in_seconds",
    "RetryStrategy": "max_retry_attempts",
    "Subnets": "subnets",
    "SecurityGroupIds": "security_group_ids",
    "Tags": "tags",
}
_MOST_HYPERPARAMETERS = 100


def name_job(options: JobOptions) -> str:
    if options.job_name is not None:
        return options.job_name
    time = datetime.now(UTC).strftime("-%Y-%m-%d-%H-%M-%S-%f")[:-3]
    base = re.sub(r"[^A-Za-z0-9]+", "-", options.base_job_name or "").strip("-") or "abreast"
    return base[: _LONGEST_NAME - len(time)].rstrip("-") + time


def build_request(
    ctx: JobContext, role: str, image: str, environment: dict[str, str], fields: dict[str, Any]
) -> dict[str, Any]:
    """Build the request. `fields` holds the parts that depend on the kind of program."""
    options = ctx.options
    metrics = options.metric_definitions
    return _drop_empty(
        {
            "TrainingJobName": ctx.name,
            "RoleArn": role,
            "AlgorithmSpecification": {
                "TrainingImage": image,
                "TrainingInputMode": options.input_mode,
                "ContainerEntrypoint": list(ENTRYPOINT),
                "MetricDefinitions": fields.get("MetricDefinitions") if metrics is None else metrics,
                "EnableSageMakerMetricsTimeSeries": options.enable_sagemaker_metrics,
            },
            "HyperParameters": _shown_hyperparameters(ctx, fields["HyperParameters"]),
            "Environment": environment,
            "InputDataConfig": [
                {"ChannelName": name, **config} for name, config in ctx.channels.configs.items()
            ],
            "OutputDataConfig": {
                "S3OutputPath": ctx.output_path,
                "KmsKeyId": options.output_kms_key,
                "CompressionType": "NONE" if options.disable_output_compression else None,
            },
            "CheckpointConfig": fields.get("CheckpointConfig"),
            "ResourceConfig": {
                "InstanceType": options.instance_type,
                "InstanceCount": options.instance_count,
                "VolumeSizeInGB": options.volume_size,
                "VolumeKmsKeyId": options.volume_kms_key,
                "KeepAlivePeriodInSeconds": options.keep_alive_period_in_seconds,
                "TrainingPlanArn": options.training_plan,
            },
            "StoppingCondition": {
                "MaxRuntimeInSeconds": options.max_run,
                "MaxWaitTimeInSeconds": (options.max_wait or 2 * options.max_run)
                if options.use_spot_instances
                else None,
            },
            "EnableManagedSpotTraining": options.use_spot_instances or None,
            "RetryStrategy": {"MaximumRetryAttempts": options.max_retry_attempts},
            "VpcConfig": {"Subnets": options.subnets, "SecurityGroupIds": options.security_group_ids},
            "EnableNetworkIsolation": options.enable_network_isolation or None,
            "EnableInterContainerTrafficEncryption": options.encrypt_inter_container_traffic or None,
            "Tags": options.tags,
        }
    )


def _shown_hyperparameters(ctx: JobContext, values: dict[str, Any]) -> dict[str, str]:
    """Return the hyperparameters that the console may show. The program reads its own from the spec."""
    public = {
        name: json.dumps(value) for name, value in values.items() if not ctx.secrets.holds_secret(value)
    }
    fitting = [name for name, text in public.items() if _fits_a_hyperparameter(name, text)]
    shown = {name: public[name] for name in fitting[:_MOST_HYPERPARAMETERS]}
    if left_out := [name[:40] for name in public if name not in shown]:
        ctx.findings.note(
            f"{', '.join(left_out)}: beyond SageMaker's limits for hyperparameters. The program gets them, "
            "but the job's description does not show them."
        )
    return shown


def _drop_empty(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {name: _drop_empty(value) if isinstance(value, dict) else value for name, value in fields.items()}
    return {name: value for name, value in kept.items() if value not in (None, {}, [])}


@functools.cache
def _request_shape() -> Any:
    model = botocore.session.Session().get_service_model("sagemaker")
    return model.operation_model("CreateTrainingJob").input_shape


def _fits_a_hyperparameter(name: str, value: str) -> bool:
    return not any(_violations({name: value}, _request_shape().members["HyperParameters"], ""))


def check_request(request: dict[str, Any]) -> list[str]:
    report = ParamValidator().validate(request, _request_shape())
    problems = report.generate_report().splitlines() or _violations(request, _request_shape(), "")
    return [_led_by_option(problem) for problem in problems]


def _led_by_option(problem: str) -> str:
    option = next((option for field, option in _OPTIONS_BY_FIELD.items() if field in problem), None)
    return f"{option}: {problem}" if option else problem


def _violations(value: Any, shape: Any, place: str) -> Iterator[str]:
    rules, kind = shape.metadata, shape.type_name
    if kind == "structure":
        for name, part in value.items():
            if name != "InstanceType":  # new types come sooner than new versions of botocore
                yield from _violations(part, shape.members[name], f"{place}.{name}".lstrip("."))
        return
    size = value if isinstance(value, int | float) else len(value)
    if size > rules.get("max", size):
        unit = {"string": " characters long", "list": " entries long", "map": " entries long"}.get(kind, "")
        yield f"{place} is {size:,}{unit}, and SageMaker allows {rules['max']:,}."
    elif "pattern" in rules and not regex.fullmatch(
        rules["pattern"], value, 0 if "\\p" in rules["pattern"] else regex.ASCII
    ):
        yield f"{place} is {value!r}, and SageMaker allows only {rules['pattern']}"
    elif "enum" in rules and value not in rules["enum"]:
        yield f"{place} is {value!r}, and SageMaker allows only {', '.join(rules['enum'])}."
    if kind == "list":
        for index, part in enumerate(value):
            yield from _violations(part, shape.member, f"{place}[{index}]")
    elif kind == "map":
        for key, part in value.items():
            yield from _violations(key, shape.key, f"A name in {place}")
            yield from _violations(part, shape.value, f"{place}[{key[:40]!r}]")


def check_combinations(options: JobOptions) -> Iterator[str]:
    """Yield violations of the rules that the API states only in its documentation."""
    if options.max_wait is not None and not options.use_spot_instances:
        yield "max_wait is how long to wait for spot instances, so it needs use_spot_instances."
    elif options.max_wait is not None and options.max_wait < options.max_run:
        yield f"max_wait includes the running time, so it must be at least max_run ({options.max_run})."
    if options.use_spot_instances and options.keep_alive_period_in_seconds:
        yield "Spot instances cannot be kept alive. Drop use_spot_instances or keep_alive_period_in_seconds."
    if bool(options.subnets) != bool(options.security_group_ids):
        yield "A VPC needs both subnets and security_group_ids."
    for definition in options.metric_definitions or []:
        try:
            regex.compile(definition.get("Regex", ""))
        except regex.error as error:
            yield f"metric_definitions: the Regex of {definition.get('Name')} is not valid: {error}."
