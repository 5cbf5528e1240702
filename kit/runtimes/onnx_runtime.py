"""Running a file in ONNX Runtime."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, ValueInfoProto
from onnx.external_data_helper import uses_external_data

from kit.core import foreign_text
from kit.core.errors import KitError, failing_as
from kit.core.files import in_utf8
from kit.core.limits import MAX_LOOP_SECONDS
from kit.core.process.memory import Footprint, Shapes, TooLarge, free_memory, require_memory
from kit.graph.onnx_file import SINGLE_FILE_LIMIT, OnnxFile
from kit.graph.provenance import source_of
from kit.graph.shapes.footprint import footprint_of, oversized_windows, run_on
from kit.graph.shapes.operator_rules import POOLS
from kit.graph.shapes.program import cycle_in
from kit.graph.shapes.propagation import ShapeEngine
from kit.graph.skim import point_to
from kit.graph.walk import all_graphs, all_nodes, all_tensors, depending_on_data
from kit.runtimes import dataflow
from kit.runtimes.dataflow import GraphDecisions, shaken_copy
from kit.runtimes.providers import Placement
from kit.runtimes.runner import Arrays, Clue, Decision, NoKernel, RunError, Runner

_LOOP_SETTING = "KIT_LOOP_SECONDS"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass
class _NativePath:
    """ONNX Runtime takes text only if it is valid UTF-8, and takes plain bytes for a model."""

    path: Path

    def __fspath__(self) -> bytes:
        return os.fsencode(self.path)


class OrtRunner(Runner):
    """Runs the file as it is on disk or, with `taps`, `file.model` with those as extra outputs.

    Inputs and outputs go by the order in `file.model`.
    """

    def __init__(
        self,
        file: OnnxFile,
        *,
        optimise: bool = True,
        label: str = "",
        taps: Sequence[str] = (),
        provider: str | None = None,
    ) -> None:
        self.label = label or "ONNX Runtime"
        self._describe(file)
        self._shaken: OrtRunner | None = None
        ops = {node.op_type for node in all_nodes(file.model)}
        self._has_loop, self._has_pool = "Loop" in ops, not ops.isdisjoint(POOLS)
        self._fitting: set[tuple] = set()  # input shapes at which the pools have room
        self._stopped = ""  # why a Loop was cut short
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False  # an arena keeps the largest batch's memory
        # Spinning threads would take the cores from PyTorch, which runs in turn with this.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimise:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        source: _NativePath | bytes = _NativePath(file.path)
        if taps:
            model = file.with_weights() if file.size < SINGLE_FILE_LIMIT else _mapped(file, options)
            extra = [name for name in taps if name not in self.output_names]
            model.graph.output.extend(ValueInfoProto(name=name) for name in extra)
            source = model.SerializeToString()
            del model
        self.placement = Placement(provider)
        with self._explained():
            self.session = self.placement.session(source, options)

    def _describe(self, file: OnnxFile) -> None:
        self.file, self.ports = file, (file.inputs, file.outputs)
        self.input_names = [port.name for port in file.inputs]
        self.output_names = [port.name for port in file.outputs]
        live = depending_on_data(file.model.graph)
        self.constant_outputs = set(self.output_names) - live
        moving = depending_on_data(file.model.graph, cancelling=True)
        self.cancelled_outputs = set(self.output_names) - moving
        self.unordered_outputs = dataflow.detections(file)
        self.random_outputs = dataflow.random_outputs(file)
        self.weights = dataflow.weights_in(file)
        self._types = dataflow.float_types(file, live)
        self.float_types = {name for computed, _ in self._types.values() for name in computed}
        self.stored_types = {name for _, stored in self._types.values() for name in stored}

    def reorder(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Take and give its tensors in another order. The file on disk stays as it is."""
        graph = (file := self.file.copy()).model.graph
        names = [self.input_names[at] for at in inputs], [self.output_names[at] for at in outputs]
        for values, order in zip((graph.input, graph.output), names, strict=True):
            rank = {name: index for index, name in enumerate(order)}
            values.sort(key=lambda value, rank=rank: rank.get(value.name, len(rank)))
        self._describe(file)

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        values = self.run_by_name(arrays)
        return _tensors([values[name] for name in self.output_names])

    def footprint(self, shapes: Shapes) -> Footprint:
        if len(shapes) != len(self.input_names):
            return Footprint()
        return footprint_of(run_on(self._engine, dict(zip(self.input_names, shapes, strict=True))))

    def types_behind(self, output: int, other: Runner) -> Set[str]:
        """Weights that are only stored small round too, unless the other side has the same."""
        computed, stored = self._types[self.output_names[min(output, len(self.output_names) - 1)]]
        return computed | (stored - other.stored_types)

    def clues(self) -> Mapping[int, Clue]:
        return dataflow.clues_in(self.file)

    def decisions(self, arrays: Arrays) -> list[Decision]:
        with suppress(RunError):
            if self._tapped:
                decisions, runner = self._tapped
                return list(decisions.read(runner.run_by_name(arrays)))
        return []

    def shaken(self, arrays: Arrays, seed: int) -> list[np.ndarray]:
        if self._shaken is None:
            shapes = {name: a.shape for name, a in zip(self.input_names, arrays, strict=True)}
            file = shaken_copy(self.file, run_on(self._engine, shapes).facts)
            self._shaken = OrtRunner(file, taps=self.output_names)
        return self._shaken.run(arrays)

    @cached_property
    def _engine(self) -> ShapeEngine:
        return ShapeEngine(self.file)

    @cached_property
    def _tapped(self) -> "tuple[GraphDecisions, OrtRunner] | None":
        """With a second session, which holds the weights a second time."""
        with suppress(RunError, TooLarge):
            if (decisions := GraphDecisions(self.file)).taps:
                require_memory(3 * self.file.size, "Watching the graph")
                return decisions, OrtRunner(self.file, taps=decisions.taps)
        return None

    def run_by_name(self, arrays: Arrays) -> dict[str, Any]:
        if len(arrays) != len(self.input_names):
            names = ", ".join(self.input_names)
            raise RunError(f"it takes {len(self.input_names)} inputs ({names}), not {len(arrays)}")
        feeds = dict(zip(self.input_names, arrays, strict=True))
        if self._has_pool and (sizes := tuple(a.shape for a in arrays)) not in self._fitting:
            for fault in oversized_windows(self._engine, dict(zip(feeds, sizes, strict=True))):
                raise RunError(f'at {fault.step.op} "{fault.step.name}": {fault.message}')
            self._fitting.add(sizes)
        with self._explained():
            values = self._watched(feeds) if self._has_loop else self.session.run(None, feeds)
            self.placement.note(self.session)
        return dict(zip((port.name for port in self.session.get_outputs()), values, strict=True))

    def _watched(self, feeds: dict[str, Any]) -> list[Any]:
        """Only its data can tell whether a Loop ends, so a clock has to.

        It runs in a thread, since Python hears no Ctrl-C while ONNX Runtime runs in its own.
        """
        if self._stopped:  # each further trial would wait as long
            raise RunError(self._stopped)
        with failing_as(f"{_LOOP_SETTING} is a number of seconds, such as 300"):
            limit = float(os.environ.get(_LOOP_SETTING) or MAX_LOOP_SECONDS + self.file.size / 1e6)
        options, start, room = ort.RunOptions(), time.monotonic(), free_memory()
        with ThreadPoolExecutor(1) as pool:
            try:
                run = pool.submit(self.session.run, None, feeds, options)
                while not self._stopped:
                    if wait([run], timeout=0.1).done:
                        return run.result()
                    if time.monotonic() - start > limit:
                        self._stopped = (
                            f"it was stopped after {limit:.0f} s, since a Loop in it may never "
                            "end. If it only needs longer, set the environment variable "
                            + _LOOP_SETTING
                        )
                    elif free_memory() < room / 4:  # a Loop keeps what each round gives
                        self._stopped = "it was stopped, since a Loop in it was filling the memory"
            finally:
                options.terminate = True
        raise RunError(self._stopped)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except KitError:
            raise
        except Exception as error:  # its errors share no narrower base
            message = " ".join(str(error).split())
            named = foreign_text.nodes_named(message)
            nodes = (node for node in all_nodes(self.file.model) if node.name in named)
            source = next(filter(None, map(source_of, nodes)), None)
            kind = NoKernel if foreign_text.lacks_kernel(message) else RunError
            raise kind(foreign_text.runtime_says(message, keep_node=True), source) from error


def _mapped(file: OnnxFile, options: ort.SessionOptions) -> ModelProto:
    """A graph to load from memory. ONNX Runtime then follows no link out of the weights' folder."""
    real = {path: path.resolve() for path in file.files()}
    folder = Path(os.path.commonpath([path.parent for path in real.values()]))
    options.add_session_config_entry(_WEIGHTS_FOLDER, os.fsencode(folder))
    model = file.copy().model
    for tensor in filter(uses_external_data, all_tensors(model)):
        path, offset, length = file.locate(tensor)
        point_to(tensor, in_utf8(real[path].relative_to(folder)), offset, length)
    return model


def _tensors(value: Any) -> list[np.ndarray]:
    """Sequence and map outputs count as the tensors in them."""
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors(item)]
    if value is None:
        return []
    return [np.asarray(list(value.values()) if isinstance(value, dict) else value)]


def open_to_run(source: Any) -> OnnxFile:
    """For the verbs that run a file. `check` and `view` take even one that never could."""
    file = OnnxFile.open(source)
    file.files()
    for _, name, _ in filter(None, map(cycle_in, all_graphs(file.model))):
        raise KitError(
            f'{file.path.name} has a cycle: "{name}" is made from its own result. '
            "No runtime runs that."
        )
    return file
