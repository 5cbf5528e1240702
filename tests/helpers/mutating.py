"""Seeded damage to a graph, of the kinds that a converter's bug or a hand edit leaves."""

import copy
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from kit.graph.walk import all_graphs, all_nodes, all_tensors

NUMBERS = [0, 1, -1, 2, -2, 3, 5, -7, 100, 2**31, 2**62, -(2**63)]
ATTRIBUTES = ["axis", "axes", "perm", "pads", "strides", "kernel_shape", "group", "to", "value"]
ATTRIBUTES += ["dilations", "auto_pad", "ceil_mode", "keepdims", "shape", "split", "value_ints"]
OPERATORS = ["", "Reshape", "Conv", "MaxPool", "Concat", "Gather", "If", "Loop", "Constant", "Add"]
OPERATORS += ["Resize", "Transpose", "Squeeze", "Gemm", "Shape", "Cast", "Slice", "Dropout", "Pad"]
TYPES = [*range(18), 99]


def numbers(rng):
    return [rng.choice(NUMBERS) for _ in range(rng.choice([1, 1, 2, 3, 4, 5]))]


def values(model):
    graphs = [graph for graph in all_graphs(model) if hasattr(graph, "initializer")]
    return [v for graph in graphs for v in (*graph.input, *graph.output, *graph.value_info)]


def set_attribute(model, node, rng):
    name = rng.choice([a.name for a in node.attribute] or ATTRIBUTES)
    name = name if rng.random() < 0.8 else rng.choice(ATTRIBUTES)
    tensor = numpy_helper.from_array(np.array(numbers(rng)))
    kinds = [rng.choice(NUMBERS), numbers(rng), 1.5, [0.5, 2.0], "text", b"\xff", ["a"], tensor]
    kept = [a for a in node.attribute if a.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, helper.make_attribute(name, rng.choice(kinds))])


def change_attribute(model, node, rng):
    attribute = rng.choice(node.attribute)
    if attribute.ints and rng.random() < 0.3:
        del attribute.ints[rng.randrange(len(attribute.ints)) :]
    elif attribute.ints:
        attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(NUMBERS)
    elif attribute.HasField("i"):
        attribute.i = rng.choice(NUMBERS)
    else:
        attribute.type = rng.randrange(15)


def drop_part(model, node, rng):
    graph = rng.choice(list(all_graphs(model)))
    of_graph = [graph.node, graph.input, graph.output, model.graph.initializer, model.opset_import]
    parts = rng.choice([node.attribute, node.input, node.output] * 3 + of_graph)
    del parts[rng.randrange(len(parts))]


def rewire(model, node, rng):
    names = [name for other in all_nodes(model) for name in (*other.input, *other.output)]
    name = rng.choice([rng.choice(names), rng.choice(names), "", "nowhere"])
    side = rng.choice([node.input, node.input, node.output])
    if rng.random() < 0.2:
        side.append(name)
    else:
        side[rng.randrange(len(side))] = name


def change_operator(model, node, rng):
    node.op_type = rng.choice(OPERATORS)


def change_value(model, node, rng):
    value = rng.choice(values(model))
    dims, roll = value.type.tensor_type.shape.dim, rng.randrange(8)
    if roll < 2:
        rng.choice(dims).dim_value = rng.choice(NUMBERS)
    elif roll == 2:
        rng.choice(dims).dim_param = rng.choice(["N", "", "?", "a b"])
    elif roll == 3:
        del dims[rng.randrange(len(dims)) :]
    elif roll == 4:
        dims.add(dim_value=2)
    elif roll == 5:
        value.type.tensor_type.elem_type = rng.choice(TYPES)
    elif roll == 6:
        value.type.tensor_type.ClearField("shape")
    else:
        value.ClearField(rng.choice(["name", "type"]))


def change_tensor(model, node, rng):
    tensor, roll = rng.choice(list(all_tensors(model))), rng.randrange(6)
    if roll < 3:
        array = np.array(numbers(rng) if roll else rng.choice(NUMBERS))
        if tensor.data_type == TensorProto.FLOAT:
            array = array.astype(np.float32) * rng.choice([1, 1, np.nan, np.inf])
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), tensor.name))
    elif roll == 3:
        tensor.data_type = rng.choice(TYPES)
    elif roll == 4:
        tensor.dims[rng.randrange(len(tensor.dims))] = rng.choice(NUMBERS)
    else:
        tensor.raw_data = tensor.raw_data[:-1]


def change_opset(model, node, rng):
    rng.choice(model.opset_import).version = rng.choice([0, -1, 1, 6, 9, 11, 13, 18, 99, 2**40])


MUTATIONS = (set_attribute, change_attribute, drop_part, rewire, change_value, change_tensor) * 3
MUTATIONS += (change_operator, change_opset)


def mutated(model, seed):
    rng, model = random.Random(seed), copy.deepcopy(model)
    wanted = rng.choice([1, 1, 2, 3])
    while wanted and (nodes := list(all_nodes(model))):
        try:
            with np.errstate(invalid="ignore"):
                rng.choice(MUTATIONS)(model, rng.choice(nodes), rng)
        except (IndexError, ValueError):  # there was nothing of that kind to change
            continue
        wanted -= 1
    return model


SEEDS = [
    """cnn (float[1,3,12,12] x, float[4,3,3,3] w0, float[4] w1, float[5,288] w2) => (float[1,5] y)
    <float[4] s = {1,1,2,2}, int64[2] flat = {1,288}> {
        a = Conv<pads=[1,1,1,1], strides=[2,2], kernel_shape=[3,3], group=1>(x, w0, w1)
        b = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(a)
        c = Resize<mode="nearest">(b, , s)
        d = Concat<axis=1>(a, c)
        e = Reshape(d, flat)
        y = Gemm<transB=1>(e, w2) }""",
    """attend (float[N,T,8] x, float[8,8] w0, float[8] w1) => (float[N,T,8] y)
    <int64[1] zero = {0}, int64[1] two = {2}, int64[2] heads = {2,4}> {
        s = Shape(x)
        lead = Slice(s, zero, two)
        to = Concat<axis=0>(lead, heads)
        p = MatMul(x, w0)
        q = Reshape(p, to)
        k = Transpose<perm=[0,2,1,3]>(q)
        m = Softmax<axis=-1>(k)
        n = Transpose<perm=[0,2,1,3]>(m)
        o = Reshape(n, s)
        y = LayerNormalization<axis=-1>(o, w1) }""",
    """tokens (int64[N,4] ids, float[9,6] w0) => (float[N,3] y, float[1,3] z)
    <int64[1] one = {1}, int64[2] halves = {3,3}, int64[2] row = {1,-1}> {
        e = Gather<axis=0>(w0, ids)
        m = ReduceMean<axes=[1], keepdims=1>(e)
        f = Squeeze(m, one)
        y, h = Split<axis=1>(f, halves)
        r = Reshape(h, row)
        c = Constant<value=float[1,3] {1,2,3}>()
        z = Add(r, c) }""",
    """flow (float[2,3] x, bool c) => (float[2,3] y) <int64 n = {3}> {
        a = If<then_branch = t () => (float[2,3] p) { p = Relu(x) },
               else_branch = e () => (float[2,3] q) { q = local.twice(x) }>(c)
        b = Loop<body = l (int64 i, bool go, float[2,3] v) => (bool on, float[2,3] u) {
            on = Identity(go)
            u = Add(v, x) }>(n, , a)
        last, y = Scan<num_scan_inputs=1, body = s (float[2,3] k, float[3] r)
            => (float[2,3] k2, float[3] r2) { k2 = Identity(k)
            r2 = Neg(r) }>(x, b) }
    <domain: "local", opset_import: ["": 17]> twice (v) => (u) { u = Add(v, v) }""",
    """unet (float[N,2,H,W] x, float[2,2,2,2] w0, float[2] w1) => (float[N,2,H,W] y)
    <int64[8] none = {0,0,0,0,0,0,0,0}, float[2] var = {1,1}> {
        a = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)
        b = BatchNormalization(a, w1, w1, w1, var)
        c = ConvTranspose<strides=[2,2]>(b, w0)
        d = Pad(c, none)
        e = Cast<to=1>(d)
        y = Add(e, x) }""",
]
