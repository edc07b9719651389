"""A pytest plugin. Where CI is set, a test that skips for a reason not listed here fails."""

import os

import pytest

# These tests need other people's files, a feature of the processor or the kernel, or more time
# than .ci/run has.
EXPECTED = (
    "the published templates are not here",
    "the recorded requests are not here",
    "this processor runs the build itself",
    "it compares with AVX2",
    "it runs only with EVERY_DRY_RUN=1",
    "no IPv6 loopback",
    "this kernel has no Landlock",
    "Landlock scopes both only from its ninth version",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip((yield))


def refuse_skip(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in EXPECTED:
            report.outcome = "failed"
            report.longrepr = f"CI expects no skip for this reason: {reason}"
    return report
