"""`rebatch` under its released name. It lives in `kit.batching`."""

from kit.batching.rebatch import rebatch

__all__ = ["rebatch"]
