"""Reports a run to the terminal, trackers, the hub and `report.html`.

All of it runs in the launching process of node 0, on plain data, without torch.
"""

from abreast.options import Settings
from abreast.reporting.hub.uploads import HubUploads, UploadError, check_hub
from abreast.reporting.page.report import write_report
from abreast.reporting.trackers.base import check_callbacks
from abreast.reporting.trackers.session import Trackers, check_trackers

__all__ = ["HubUploads", "Trackers", "UploadError", "check_callbacks", "check_destinations", "write_report"]


def check_destinations(settings: Settings) -> None:
    """Refuse a tracker or a repository that cannot be used."""
    check_trackers(settings)
    check_hub(settings)
