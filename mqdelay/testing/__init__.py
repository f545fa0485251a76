"""Test delays of any length in no time, through the real worker."""

from mqdelay.hooks import Run
from mqdelay.testing._virtual import BlockingVirtualClient, VirtualClient

__all__ = ["BlockingVirtualClient", "Run", "VirtualClient"]
