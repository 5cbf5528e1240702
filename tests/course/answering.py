"""Trying an answer as a learner would: in place of the stub, after the notebook's imports."""

import ast
import linecache

import nbformat

from kit.course.teaching.lab import notebooks_folder


def _stubs():
    for path in sorted(notebooks_folder().glob("*.ipynb")):
        cells = [c for c in nbformat.read(path, as_version=4).cells if c.cell_type == "code"]
        for cell in cells:
            if "exercise" in cell.metadata:
                yield cell.metadata.exercise, (cells[1].source, cell.source)


STUBS = dict(_stubs())


def feedback_on(name, code=None):
    """The check's feedback on `code`, or on the stub. Run it in a scratch folder."""
    imports, stub = STUBS[name]
    *body, check = ast.parse(stub).body
    code = ast.unparse(ast.Module(body, [])) if code is None else code
    # Exporters read a function's source.
    file = f"<ipython-input-{abs(hash(code))}>"
    linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
    namespace = {"__name__": "__main__"}
    exec(imports, namespace)
    exec(compile(code, file, "exec"), namespace)
    return eval(ast.unparse(check), namespace)
