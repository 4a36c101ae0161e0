"""Starts worker processes and watches them. Every worker imports this, so it does not import torch."""

from abreast.cluster.mailbox import note_progress as note_progress
from abreast.cluster.mailbox import send_event as send_event
from abreast.cluster.signals import Interrupted as Interrupted
from abreast.cluster.signals import defer_stops as defer_stops
from abreast.cluster.signals import stop_signal as stop_signal
from abreast.launcher.failures.report import TransientError as TransientError
from abreast.launcher.failures.report import explained as explained
from abreast.launcher.failures.report import own_exception as own_exception
from abreast.launcher.job import run_workers as run_workers
from abreast.launcher.rendezvous.connect import connect_nodes as connect_nodes
from abreast.launcher.rendezvous.join import join_job as join_job
from abreast.launcher.rendezvous.nodes import NodeLost as NodeLost
from abreast.launcher.rendezvous.nodes import Nodes as Nodes
from abreast.launcher.workers.launch import Launch as Launch
