"""ONNX Export Kit: export a PyTorch model, look at its graph, and prove that it matches.

Names are imported on first use, so working on a file loads neither torch nor the widgets.
"""

import os
from typing import TYPE_CHECKING

from kit.core.lazy import lazy_names

# ONNX Runtime reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "Comparison": "parity.comparison",
    "Conversion": "targets.result",
    "Export": "exporting.result",
    "ExportError": "core.errors",
    "Finding": "core.findings",
    "Fix": "repairs.result",
    "Inputs": "models.calling.inputs",
    "KitError": "core.errors",
    "Precision": "precision.result",
    "Report": "diagnosis.report",
    "ShapeExplorer": "widgets.shape_explorer",
    "ShapeTrace": "models.tracing.trace",
    "Timing": "timing.result",
    "Tolerance": "parity.tolerance",
    "Workbench": "widgets.workbench",
    "check": "diagnosis.check",
    "check_targets": "targets.checks",
    "compare": "parity.compare",
    "convert": "targets.convert",
    "export": "exporting.export",
    "fix": "repairs.fix",
    "infer_inputs": "models.probing.inference",
    "list_models": "models.loading.catalog",
    "load_model": "models.loading.load",
    "time_it": "timing.time_it",
    "trace_shapes": "models.tracing.trace",
    "view": "widgets.viewer",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from kit.core.errors import ExportError as ExportError
    from kit.core.errors import KitError as KitError
    from kit.core.findings import Finding as Finding
    from kit.diagnosis.check import check as check
    from kit.diagnosis.report import Report as Report
    from kit.exporting.export import export as export
    from kit.exporting.result import Export as Export
    from kit.models.calling.inputs import Inputs as Inputs
    from kit.models.loading.catalog import list_models as list_models
    from kit.models.loading.load import load_model as load_model
    from kit.models.probing.inference import infer_inputs as infer_inputs
    from kit.models.tracing.trace import ShapeTrace as ShapeTrace
    from kit.models.tracing.trace import trace_shapes as trace_shapes
    from kit.parity.compare import compare as compare
    from kit.parity.comparison import Comparison as Comparison
    from kit.parity.tolerance import Tolerance as Tolerance
    from kit.precision.result import Precision as Precision
    from kit.repairs.fix import fix as fix
    from kit.repairs.result import Fix as Fix
    from kit.targets.checks import check_targets as check_targets
    from kit.targets.convert import convert as convert
    from kit.targets.result import Conversion as Conversion
    from kit.timing.result import Timing as Timing
    from kit.timing.time_it import time_it as time_it
    from kit.widgets.shape_explorer import ShapeExplorer as ShapeExplorer
    from kit.widgets.viewer import view as view
    from kit.widgets.workbench import Workbench as Workbench
else:
    __getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
