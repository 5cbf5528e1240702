"""Parsing and building with TensorRT."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_NO_DRIVER = re.compile(r".*(Cuda Runtime|CUDA initialization|CUDA driver).*\n?")
_PLACE_IN_SOURCE = re.compile(r" In \S+ at \S+:\d+")
_TYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


def _logger(trt: Any, errors: list[str]) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.INFO):
                print(f"[{severity.name}] {message}", file=sys.stderr)
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    return Logger()


def _edition(errors: list[str]) -> tuple[Any, str, Any, Any]:
    """The module, its name, a logger and a builder."""
    if find_spec("tensorrt"):
        try:
            import tensorrt

            logger = _logger(tensorrt, errors)
            builder = tensorrt.Builder(logger)
            tensorrt.init_libnvinfer_plugins(logger, "")
            return tensorrt, "TensorRT", logger, builder
        except (ImportError, TypeError, RuntimeError) as error:  # no driver, or no GPU
            if not find_spec("tensorrt_rtx_bindings"):
                raise RuntimeError(
                    f"TensorRT can't start without a GPU ({error}). To build without one: "
                    "python -m pip install tensorrt-rtx-cu13-bindings tensorrt-rtx-cu13-libs"
                ) from error
    import tensorrt_rtx_bindings as rtx

    logger = _logger(rtx, errors)
    return rtx, "TensorRT-RTX", logger, rtx.Builder(logger)


def build(source: str, result: str, ranges: dict) -> dict:
    errors: list[str] = []
    trt, name, logger, builder = _edition(errors)
    edition = f"{name} {trt.__version__}"
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(source):
        found = [parser.get_error(index) for index in range(parser.num_errors)]
        raise _refusal(edition, [_with_node(error) for error in found[:1]] or errors)
    config = builder.create_builder_config()
    if ranges:
        profile = builder.create_optimization_profile()
        for input_name, shapes in ranges.items():
            profile.set_shape(input_name, *shapes)
        config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise _refusal(edition, errors)
    Path(result).write_bytes(engine)
    return {
        "edition": edition,
        "inputs": [_port(network.get_input(index)) for index in range(network.num_inputs)],
        "outputs": [_port(network.get_output(index)) for index in range(network.num_outputs)],
    }


def _with_node(error: Any) -> str:
    node = error.node_name()
    return error.desc() if node in error.desc() else f"{error.desc()} (node {node})"


def _refusal(edition: str, errors: list[str]) -> RuntimeError:
    said = _PLACE_IN_SOURCE.sub("", _NO_DRIVER.sub("", "\n".join(errors)))
    return RuntimeError(f"{said.strip() or ' '.join(errors)} [{edition}]")


def _port(tensor: Any) -> tuple:
    dtype = _TYPES.get(tensor.dtype.name, tensor.dtype.name.lower())
    return tensor.name, dtype, [size if size >= 0 else None for size in tensor.shape]


def load(result: str) -> str:
    return "an engine needs an NVIDIA GPU, and the kit runs nothing on one"
