"""ONNX Export Kit: export a PyTorch model, look at its graph, and verify that it matches.

The public names are listed in __init__.pyi. Each is imported on first use, so working on a file
loads neither torch nor the widgets.
"""

import os

from kit.core.lazy import lazy_names

# ONNX Runtime reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__getattr__, __dir__, __all__ = lazy_names(__name__)
