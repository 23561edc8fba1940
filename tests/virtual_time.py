"""An event loop whose clock jumps to the next timer, so that times are exact on any machine."""

import asyncio
import selectors
import sys
import time
from contextlib import ExitStack
from unittest.mock import patch

import anyio

_MOST_PASSES = 200_000  # far more than any test needs, so that a hang fails at once


class _Jumping(selectors.SelectSelector):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.passes = 0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        assert self.passes < _MOST_PASSES, "it does not end"
        self.now += timeout
        self.passes += 1
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _Jumping()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now

    @property
    def passes(self):
        """How often the loop has looked for something to read."""
        return self._jumping.passes

    def block(self, seconds):
        """As if a callback computed for this long."""
        self._jumping.now += seconds


def run_in_virtual_time(main):
    """Run `main` from time 0. loadgen's modules read the loop's clock meanwhile."""
    loop = VirtualLoop()
    modules = [module for name, module in sys.modules.items() if name.startswith("loadgen.")]
    readers = [module for module in modules if vars(module).get("monotonic") is time.monotonic]
    with ExitStack() as patches:
        for module in readers:
            patches.enter_context(patch.object(module, "monotonic", loop.time))
        return anyio.run(main, backend_options={"loop_factory": lambda: loop})
