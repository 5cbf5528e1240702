"""A file and a model in which every name is markup, maths, quotes and escapes at once."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MARKUP = (
    "</script></style><b class=stray>'\"$\\frac{$ \\n\n&lt;名前</b><img class=stray src=data:,>"
)
# Windows allows few of these in a file's name.
FILE_STEM = '<b class=stray>it\'s "$x^$" \\ 名'


def name(word):
    return f"{word} {MARKUP}"


def marked_up_file(path, pads=(0, 0, 0, 0), factor=2.0):
    """Its branches meet only with pads=(0, 0, 1, 1)."""

    def node(kind, reads, writes, **attributes):
        reads = list(map(name, reads))
        return helper.make_node(kind, reads, [name(writes)], name(kind), MARKUP, **attributes)

    def port(word, channels):
        shape = [name("batch"), channels, 5, 5]
        return helper.make_tensor_value_info(name(word), TensorProto.FLOAT, shape, MARKUP)

    nodes = [
        node("MaxPool", ["x"], "pooled", kernel_shape=[2, 2], strides=[1, 1], pads=pads),
        node("Mul", ["pooled", "factor"], "scaled"),
        node("Concat", ["scaled", "x"], "y", axis=1),
    ]
    weight = numpy_helper.from_array(np.array([factor], np.float32), name("factor"))
    graph = helper.make_graph(nodes, name("graph"), [port("x", 2)], [port("y", 4)], [weight])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=opsets, producer_name=MARKUP), path
    )
    return str(path)
