"""The `abreast` command, which then prints the seconds from dpo's reference pass to the last step's end.

`train_seconds` leaves that pass out, and the peers' time includes it.
"""

import runpy
import time

from abreast.reporting.terminal import Terminal


def main() -> None:
    moments, on_event = {}, Terminal.on_event

    def noting_the_time(terminal: Terminal, event: dict) -> None:
        moments[event["text"] if event["kind"] == "phase" else event["kind"]] = time.perf_counter()
        on_event(terminal, event)

    Terminal.on_event = noting_the_time
    try:
        runpy.run_module("abreast", run_name="__main__")
    finally:
        if "step" in moments:
            print("\nwith the reference:", moments["step"] - moments["running the untrained model"])


if __name__ == "__main__":
    main()
