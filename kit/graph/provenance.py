"""Which PyTorch module and which line of Python a node came from."""

import ast
import re

from onnx import ModelProto, NodeProto

from kit.core.source import SourceLine, frames_in, short_path, source_in_text
from kit.graph.walk import all_graphs, all_nodes

STACK_TRACE = "pkg.torch.onnx.stack_trace"
NAME_SCOPES = "pkg.torch.onnx.name_scopes"
_QUOTED_PATH = re.compile(r"""(["'])((?:/|[A-Za-z]:[\\/]|\\\\)[^\n]*?[\\/][^\n]*?)\1""")
_LEGACY_FRAME = re.compile(r"^(.+?)\((\d+)\): (\S+)$", re.MULTILINE)


def _metadata(node: NodeProto, key: str) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == key), "")


def source_of(node: NodeProto) -> SourceLine | None:
    if trace := _metadata(node, STACK_TRACE):
        return source_in_text(trace)
    # The TorchScript exporter, when verbose, lists frames innermost first as "file(line): name".
    frames = reversed(_LEGACY_FRAME.findall(node.doc_string))
    return source_in_text("\n".join(f'File "{f}", line {n}, in {name}' for f, n, name in frames))


def stack_of(node: NodeProto) -> list[SourceLine]:
    return frames_in(_metadata(node, STACK_TRACE))


def module_of(node: NodeProto) -> str | None:
    """The qualified name of the innermost module, "" for the root, None if the file doesn't say."""
    if scopes := _metadata(node, NAME_SCOPES):
        try:
            return str(ast.literal_eval(scopes)[-2])
        except (ValueError, SyntaxError, IndexError, TypeError, KeyError):
            return None
    if not node.name.startswith("/"):
        return None
    # "/layer1/layer1.0/conv1/Conv": a numbered child repeats the name of its container.
    path: list[str] = []
    previous = ""
    for scope in node.name.split("/")[1:-1]:
        if previous and scope.startswith(f"{previous}."):
            path.pop()
        path.append(scope)
        previous = scope
    return ".".join(path)


def remove_local_paths(model: ModelProto) -> None:
    """Shorten the paths in stored stack traces, which would tell others about this machine."""
    for part in (model, *all_graphs(model), *all_nodes(model)):
        for entry in part.metadata_props:
            entry.value = _QUOTED_PATH.sub(lambda m: m[1] + short_path(m[2]) + m[1], entry.value)
        if part.doc_string:
            part.doc_string = _LEGACY_FRAME.sub(
                lambda m: f"{short_path(m[1])}({m[2]}): {m[3]}", part.doc_string
            )
