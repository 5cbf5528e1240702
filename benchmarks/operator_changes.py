"""One change to each of onnx's operator tests, with ONNX Runtime as the judge of `check`.

python benchmarks/operator_changes.py [--seed 0] [--changes 2000]

The change is to an attribute, a constant, a type or a shape. The judge runs the changed file on the
test's own data, which `check` doesn't get. The tests feed nearly everything as an input, so in
three of four files the inputs after the first become constants, as they are in real models. What
the outputs declare is left out, or every change of a size would be noticed by that alone.
"""

import argparse
import random
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

Arrays = dict[str, np.ndarray]
TYPES = ("float32", "float64", "float16", "int64", "int32", "uint8", "int8", "bool")
WORDS = ("NOTSET", "SAME_UPPER", "VALID", "linear", "bilinear", "reflect", "sum", "reverse", "")


def runs(model: bytes, feeds: Arrays) -> bool:
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        ort.InferenceSession(model, options).run(None, feeds)
    except Exception:
        return False
    return True


def serve(pipe: Connection) -> None:
    with suppress(EOFError):
        while True:
            pipe.send(runs(*pipe.recv()))


class Judge:
    """In a process of its own, since some changes crash or hang the runtime."""

    process = None

    def runs(self, model: onnx.ModelProto, feeds: Arrays) -> bool:
        if self.process is None:
            self.pipe, theirs = Pipe()
            self.process = get_context("spawn").Process(target=serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send((model.SerializeToString(), feeds))
        with suppress(EOFError):
            if self.pipe.poll(30):
                return self.pipe.recv()
        self.process.kill()
        self.process = None
        return False


def other_number(number: float, rng: random.Random) -> float:
    options = {number + 1, number - 1, number * 2, -number, 0, 1, -1, number + 5} - {number}
    return type(number)(rng.choice(sorted(options)))


def other_value(value: object, rng: random.Random) -> object:
    if isinstance(value, bytes):
        return rng.choice(
            [word for word in (*WORDS, value.decode().upper()) if word != value.decode()]
        )
    if isinstance(value, list):
        at = rng.randrange(len(value))
        changed = [*value[:at], other_value(value[at], rng), *value[at + 1 :]]
        return rng.choice([changed, changed, value[:-1] or changed, value + value[:1]])
    return other_number(value, rng)


def change_attribute(model: onnx.ModelProto, arrays: Arrays, rng: random.Random) -> str:
    """Any that the schema has, whether or not the node sets it."""
    node = rng.choice(model.graph.node)
    version = next(opset.version for opset in model.opset_import if opset.domain == node.domain)
    known = onnx.defs.get_schema(node.op_type, version, node.domain).attributes
    stated = {name: a.default_value for name, a in known.items() if a.default_value.type}
    stated |= {attribute.name: attribute for attribute in node.attribute}
    values = {name: helper.get_attribute_value(a) for name, a in sorted(stated.items())}
    name = rng.choice([n for n, v in values.items() if isinstance(v, int | float | bytes | list)])
    new = helper.make_attribute(name, value := other_value(values[name], rng))
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, new])
    return f"{node.op_type} {name}={value}"


def change_constant(model: onnx.ModelProto, arrays: Arrays, rng: random.Random) -> str:
    small = [n for n, a in list(arrays.items())[1:] if 0 < a.size <= 16 and a.dtype.kind in "if"]
    name = rng.choice(small)
    array = arrays[name] = arrays[name].copy()
    at = rng.randrange(array.size)
    array.flat[at] = np.array(other_number(array.flat[at].item(), rng)).astype(array.dtype)
    return f"{name}={array.tolist()}"


def change_type(model: onnx.ModelProto, arrays: Arrays, rng: random.Random) -> str:
    name = rng.choice([name for name, array in arrays.items() if array.dtype.name in TYPES])
    arrays[name] = arrays[name].astype(rng.choice([t for t in TYPES if t != arrays[name].dtype]))
    return f"{name} as {arrays[name].dtype}"


def change_shape(model: onnx.ModelProto, arrays: Arrays, rng: random.Random) -> str:
    shape = list(arrays[name := rng.choice(list(arrays))].shape)
    options = [[1, *shape], shape[1:] or [2]]
    for at, size in enumerate(shape):
        options += [[*shape[:at], new, *shape[at + 1 :]] for new in (size + 1, size - 1 or 3)]
    arrays[name] = np.resize(arrays[name], rng.choice(options))
    return f"{name} of shape {arrays[name].shape}"


def changed(case: object, rng: random.Random) -> tuple[onnx.ModelProto, Arrays, str]:
    """Raises IndexError if the test has nothing of the kind that was drawn."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    arrays, graph = feeds_of(case), model.graph
    change = rng.choice([change_attribute] * 2 + [change_constant, change_type, change_shape])
    what = change(model, arrays, rng)
    fed = list(arrays)[: 1 if change is change_constant or rng.random() < 0.75 else None]
    graph.ClearField("input")
    graph.ClearField("value_info")
    for name, array in arrays.items():
        tensor = numpy_helper.from_array(array, name)
        if name in fed:
            graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, array.shape))
        else:
            graph.initializer.append(tensor)
    for value in graph.output:
        value.ClearField("type")
    model.ir_version = max(model.ir_version, 4)
    return model, {name: arrays[name] for name in fed}, what


def feeds_of(case: object) -> Arrays:
    names = (value.name for value in case.model.graph.input)
    return dict(zip(names, map(np.asarray, case.data_sets[0][0]), strict=True))


def sound_cases(judge: Judge) -> list:
    from onnx.backend.test.case.node import collect_testcases

    return [
        case
        for case in sorted(collect_testcases(None), key=lambda case: case.name)
        if all(isinstance(value, np.ndarray | np.generic) for value in case.data_sets[0][0])
        and judge.runs(case.model, feeds_of(case))
    ]


def main() -> None:
    import kit

    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--changes", type=int, default=2000)
    options, judge = parser.parse_args(), Judge()
    warnings.simplefilter("ignore")
    cases, rng = sound_cases(judge), random.Random(options.seed)
    counts = {True: Counter(), False: Counter()}
    with tempfile.TemporaryDirectory() as folder:
        while sum(map(Counter.total, counts.values())) < options.changes:
            try:
                model, feeds, what = changed(case := rng.choice(cases), rng)
            except (IndexError, ValueError):
                continue
            onnx.save(model, path := Path(folder, "changed.onnx"))
            works, report = judge.runs(model, feeds), kit.check(path)
            counts[works][report.status] += 1
            if report.status == ("failed" if works else "passed"):
                said = "".join(f"  {f.code} {f.message}" for f in report.errors[:1])
                print(
                    f"{'false error' if works else 'missed':<12}{case.name}: {what}{said}",
                    flush=True,
                )
    for works, title, wrong in ((False, "refused", "passed"), (True, "run", "failed")):
        total, tally = counts[works].total(), dict(counts[works])
        print(f"{total} that are {title}: {tally}; {counts[works][wrong] / total:.2%} {wrong}")


if __name__ == "__main__":
    main()
