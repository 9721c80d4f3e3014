"""Capture: a Python frame goes in; graphs, guards, rewritten bytecode and breaks come out.

The interpreter runs the program's bytecode on real Python values. Only tensors and sizes are stand-ins.
Whatever it reads from outside becomes a guard, whatever it writes there becomes an effect, and whatever
it does to tensors becomes a graph. Where it cannot go on, CPython runs one instruction and capture resumes.

Read the modules in this order:

    decode, liveness                        CPython's bytecode, as a few instructions of our own
    values, sources, guards                 what the interpreter holds, where it came from, what is assumed of it
    outside, inputs                         reading and writing the world beyond the captured code
    frames, generators, interpreter         the machine
    steps, operations                       what each instruction does
    calls, semantics/, polyfills            what calls, attributes, operators, containers and PyTorch mean
    graph, sizes, ambient, assertions       the FX graph, its symbolic sizes, its modes and its checks
    breaks, points, rebuild, rewrite        stopping, and the code that runs in the program's place
    segment, program, transaction           compiling, caching and running that code
    eager, hook                             handing frames to CPython, and catching the frames that it starts
    callables, history                      what `compile` returns, and the record that reports are made from
"""
