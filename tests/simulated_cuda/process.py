"""Gives the simulated device to the engine of a real `typica` command, and reads back
what it saw.
"""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

_VARIABLE = "SIMULATED_CUDA"
_FOLDER = Path(__file__).parent
_ROOT = _FOLDER.parents[1]
_for_life = ExitStack()


def environment(report, card="RTX_4090", idle_kernels=()):
    """The device writes to `report` after each step.

    `idle_kernels` are planted faults: they do nothing.
    """
    settings = {"report": str(report), "card": card, "idle_kernels": list(idle_kernels)}
    return {
        _VARIABLE: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(
            map(str, [_FOLDER / "site", _ROOT, _ROOT / "server"])
        ),
        "TRITON_INTERPRET": "1",
    }


def read_report(report):
    return json.loads(report.read_text().splitlines()[-1])


def install_if_asked():
    if _VARIABLE in os.environ and {"typica.engine.worker", "doctor"} & set(
        sys.orig_argv
    ):
        _install(**json.loads(os.environ[_VARIABLE]))


def _install(report, card, idle_kernels):
    from tests.simulated_cuda import device as cards
    from tests.simulated_cuda import interpreter
    from tests.simulated_cuda.runtime import simulated_cuda
    from typica.engine import startup

    interpreter.install()
    device = _for_life.enter_context(simulated_cuda(getattr(cards, card)))
    device.broken_kernels = dict.fromkeys(idle_kernels, lambda *_, **__: None)
    start = startup.start_engine

    def start_and_watch(*arguments):
        engine = start(*arguments)
        device.is_serving = True
        step = engine.step

        def step_and_report():
            events = step()
            with Path(report).open("a") as file:
                print(
                    json.dumps(
                        {"faults": list(map(str, device.faults)), **device.counts}
                    ),
                    file=file,
                )
            return events

        engine.step = step_and_report
        return engine

    startup.start_engine = start_and_watch
