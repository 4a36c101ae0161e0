"""Runs all the checks, on every node of the job."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from abreast.doctor import machine
from abreast.doctor.all_reduce import check_links
from abreast.doctor.results import CheckResult
from abreast.errors import JobError, UsageError
from abreast.launcher import Nodes, join_job
from abreast.notices import kept_by
from abreast.options import Settings

LIMIT_SECONDS = 90.0


@dataclass
class DoctorReport:
    findings: list[CheckResult]
    notices: list[str] = field(default_factory=list)
    all_reduce: dict[str, Any] | None = None

    @property
    def ok(self) -> bool:
        return all(finding.status != "fault" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        checks = [finding._asdict() for finding in self.findings]
        return {"ok": self.ok, "checks": checks, "all_reduce": self.all_reduce, "notices": self.notices}


def run_checks(settings: Settings, show: Callable[[DoctorReport], None]) -> DoctorReport:
    """Run the checks. `show` is called before any node exits, since mpirun then ends all tasks."""
    devices, gpus = machine.check_devices(settings.use_cpu)
    own = [*machine.check_software(), *machine.check_builds(gpus), *devices]
    own += machine.check_host(gpus, settings.output_dir)
    report = DoctorReport([finding._replace(host=socket.gethostname()) for finding in own])
    given = settings.model_copy(update={"use_cpu": not gpus})
    try:
        with kept_by(report.notices.append), join_job(given) as (options, nodes):
            spans_hosts = nodes.count > nodes.placement.tasks_per_host
            of_job = [*machine.check_limits(gpus, spans_hosts), *machine.check_host_name(spans_hosts)]
            report.findings += [finding._replace(host=socket.gethostname()) for finding in of_job]
            if nodes.count > 1:
                report.findings = _gather_results(own + of_job, nodes)
            assert options.devices
            mixed = _disagreement("devices", "GPUs" if gpus else "CPUs", nodes)
            report.findings += _disagreement("versions", machine.versions(), nodes) + mixed
            if not mixed:
                limit = settings.hang_timeout or LIMIT_SECONDS
                finding, report.all_reduce = check_links(options.devices, bool(gpus), nodes, limit)
                report.findings.append(finding)
            if nodes.shows_output:
                show(report)
    except (UsageError, JobError) as error:
        report.findings.append(CheckResult.of_error("job", error))
        show(report)
    return report


def _gather_results(own: list[CheckResult], nodes: Nodes) -> list[CheckResult]:
    """Gather all nodes' results. Of the tasks on one host, all but the first add only problems."""
    if nodes.rank % nodes.placement.tasks_per_host:
        own = [finding for finding in own if finding.status != "ok"]
    by_node = zip(nodes.members, nodes.gather(own), strict=True)
    found = (
        CheckResult(*fields)._replace(host=member.host) for member, listed in by_node for fields in listed
    )
    return list(dict.fromkeys(found))


def _disagreement(check: str, own: str, nodes: Nodes) -> list[CheckResult]:
    first, *others = zip(nodes.members, nodes.gather(own), strict=True)
    for member, value in others:
        if value != first[1]:
            fault = f"The nodes differ: {first[0]} has {first[1]}, and {member} has {value}."
            return [CheckResult(check, fault, "fault", f"Give every node the same {check}.")]
    return []
