"""The limits past which the kit refuses a job. Each lies above what real models need."""

MAX_NODES = 500_000  # with subgraphs, and with a function's nodes counted at every call
MAX_NESTING = 64  # subgraphs and function calls inside each other

MAX_LOOP_ROUNDS = 10**8  # of a Loop whose condition never ends it
MAX_LOOP_SECONDS = 20  # for one run of a graph with a Loop, and one more for each MB of the file

MAX_PATHS = 16  # through a model's Python, when each is captured and joined under an If
MAX_DECISIONS = 200  # on one of those paths

MAX_RECORDED_CALLS, MAX_RECORDED_BYTES = 64, 2**28  # after which calls are only counted
MAX_SPEC_CHARACTERS = 10_000  # in one line of typed shapes
MAX_ELEMENTS = 2**40  # in one typed shape, whether or not it will be filled with numbers
MAX_CFG_BYTES = 2**22
MAX_CFG_NUMBER = 2**16  # a width, a count of filters, a stride

# Work that fills tensors is also limited by the memory that is free: see kit.core.process.memory.
MAX_DUMMY_ELEMENTS = 2**29  # in an input that is made from a shape: 2 GiB of float32
MAX_GUESS_ELEMENTS = 2**23  # in an input that probing makes up
MAX_GUESS_BYTES = 2**28  # of activations, for a guess that is known to fail

# The run that `check` makes in a child process. Past these it says that the graph was not run.
MAX_PROBE_BYTES = 2**29  # of activations, as the shapes predict them
MAX_PROBE_ELEMENTS = 2**25  # that go in and out of a node that is run by itself
MAX_PROBE_MEMORY = 2**31  # that the child may take, and never over half of what is free
MAX_PROBE_SECONDS = 60  # a last resort, for a graph that hangs
