"""With this folder on PYTHONPATH, a real server logs its costliest loop callbacks and steps.

Each new maximum of processor time is the event "fuzz_cost", with `place` and `seconds`.
"""

import functools
import logging
import sys
import time

worst = {"seconds": 0}
mask_seconds = [0.0]  # This totals the time that the engine has waited for mask threads.


def measured(function, report):
    @functools.wraps(function)
    def wrapper(*arguments):
        began = time.thread_time() + mask_seconds[0]
        result = function(*arguments)
        seconds = time.thread_time() + mask_seconds[0] - began
        if seconds > worst["seconds"]:
            worst["seconds"] = seconds
            report(seconds)
        return result

    return wrapper


def probe_front():
    from asyncio.events import Handle

    import structlog

    def report(seconds):
        structlog.get_logger().info("fuzz_cost", place="loop", seconds=seconds)

    Handle._run = measured(Handle._run, report)


def probe_engine():
    from appliance.engine.core import EngineCore
    from appliance.engine.structured_output.mask_threads import MaskJob

    def report(seconds):
        logging.getLogger("appliance").info(
            "fuzz_cost", extra={"place": "step", "seconds": seconds}
        )

    def charge(job, original=MaskJob.charge):
        before = job.seconds
        original(job)
        mask_seconds[0] += job.seconds - before

    MaskJob.charge = charge
    EngineCore.step = measured(EngineCore.step, report)
    EngineCore.receive = measured(EngineCore.receive, report)


if "appliance.worker" in sys.orig_argv:
    probe_engine()
elif "start" in sys.orig_argv:
    probe_front()
