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
    "Conversion": "workflows.convert_result",
    "Export": "workflows.export_result",
    "ExportError": "core.errors",
    "Finding": "core.findings",
    "Fix": "workflows.fix_result",
    "Inputs": "models.inputs",
    "KitError": "core.errors",
    "Precision": "parity.precision.result",
    "Report": "diagnosis.report",
    "ShapeExplorer": "widgets.shape_explorer",
    "ShapeTrace": "workflows.trace",
    "Timing": "workflows.timing_result",
    "Tolerance": "parity.tolerance",
    "Workbench": "widgets.workbench",
    "check": "workflows.check",
    "check_targets": "workflows.convert_checks",
    "compare": "workflows.compare",
    "convert": "workflows.convert",
    "export": "workflows.export",
    "fix": "workflows.fix",
    "infer_inputs": "models.inference",
    "list_models": "models.catalog",
    "load_model": "workflows.load",
    "time_it": "workflows.timing",
    "trace_shapes": "workflows.trace",
    "view": "widgets.viewer",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from kit.core.errors import ExportError as ExportError
    from kit.core.errors import KitError as KitError
    from kit.core.findings import Finding as Finding
    from kit.diagnosis.report import Report as Report
    from kit.models.catalog import list_models as list_models
    from kit.models.inference import infer_inputs as infer_inputs
    from kit.models.inputs import Inputs as Inputs
    from kit.parity.comparison import Comparison as Comparison
    from kit.parity.precision.result import Precision as Precision
    from kit.parity.tolerance import Tolerance as Tolerance
    from kit.widgets.shape_explorer import ShapeExplorer as ShapeExplorer
    from kit.widgets.viewer import view as view
    from kit.widgets.workbench import Workbench as Workbench
    from kit.workflows.check import check as check
    from kit.workflows.compare import compare as compare
    from kit.workflows.convert import convert as convert
    from kit.workflows.convert_checks import check_targets as check_targets
    from kit.workflows.convert_result import Conversion as Conversion
    from kit.workflows.export import export as export
    from kit.workflows.export_result import Export as Export
    from kit.workflows.fix import fix as fix
    from kit.workflows.fix_result import Fix as Fix
    from kit.workflows.load import load_model as load_model
    from kit.workflows.timing import time_it as time_it
    from kit.workflows.timing_result import Timing as Timing
    from kit.workflows.trace import ShapeTrace as ShapeTrace
    from kit.workflows.trace import trace_shapes as trace_shapes
else:
    __getattr__ = lazy_names(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
