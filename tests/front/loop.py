"""Lets pytest run a test that is a coroutine function."""

import asyncio
import functools


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(test(*arguments, **keywords))

    return run
