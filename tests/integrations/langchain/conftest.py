"""What LangChain's own suites need of pytest."""

import asyncio
import inspect

import pytest


def pytest_configure(config):
    """Their markers are unknown when plugins are off, and collecting them would fail."""
    for name in ("benchmark", "vcr"):
        config.addinivalue_line("markers", f"{name}: used by langchain-tests")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Their `async def` tests have no marker."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True
