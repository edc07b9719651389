"""A pytest plugin. Where CI is set, a test that skips for a reason not listed here fails."""

import os

import pytest

# These skips depend on what .ci/run cannot install: other people's files, and features of the
# processor or the kernel.
EXPECTED = (
    "the published templates are not here",
    "the recorded requests are not here",
    "this processor runs the build itself",
    "it compares with AVX2",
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
