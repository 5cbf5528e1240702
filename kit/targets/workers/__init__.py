"""Scripts for the child process. It may be another Python, so they import nothing of the kit.

Each has two functions. `build(source, result, ranges)` writes the result, and returns the tool's
edition with the inputs and outputs as (name, type, shape). `load(result)` returns a function from
input arrays to output arrays, or a sentence that says why the result can't be run here.
"""
