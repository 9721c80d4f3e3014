"""Capture: a Python frame goes in; graphs, guards, rewritten bytecode and breaks come out.

The interpreter runs the program's bytecode on real Python values. Only tensors and sizes are stand-ins.
Whatever it reads from outside becomes a guard, whatever it writes there becomes an effect, and whatever
it does to tensors becomes a graph. Where it cannot go on, CPython runs one instruction and capture resumes.

Read the folders in this order:

    bytecode/decode, liveness       CPython's bytecode, as a few instructions of our own
    interpreting/                   the machine: its values, frames and instructions, and the world outside it
    guarding/                       where each value came from, what is assumed of it, and how that is checked
    semantics/                      what calls, attributes, operators, containers and PyTorch mean
    recording/                      the FX graph, its inputs, symbolic sizes and modes, and undoing it
    breaks, points, limits          why capture stops, and where it goes on
    bytecode/rebuild, rewrite       the code that runs in the program's place
    segment, program                compiling, caching and running that code
    bytecode/eager, hook            handing frames to CPython, and catching the frames that it starts
    controls, sharing               PyTorch's stances and settings, and modules that borrow each other's segments
    callables, methods, tally       what `compile` returns, the other ways into it, and what those leave eager
    history                         the record that reports are made from

In `interpreting/`, start at `interpreter`; in `guarding/`, at `sources`; in `semantics/`, at `registry`; and in
`recording/`, at `graph`.
"""
