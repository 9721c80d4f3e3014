"""Reads a run of PyTorch's own `torch.compile` into the records that our compiler keeps, so one report serves both.

    engine      the arguments of torch.compile, and a callable that is compiled under them
    session     one stretch of recording: it sets the taps, and keeps each frame that Dynamo compiles
    taps        where we listen inside Dynamo, AOTAutograd and Inductor
    isolation   keeps our compiles out of the caches that the user's own compiled functions rely on
    dynamo      breaks, guards and recompiles, in plain words
    graphs      FX graphs as listings, with their origins
    inductor    fusion groups, refusals, kernels and the calling code
    replay      timing

Every use of a private name of those three projects stands in this package. A name that a version of PyTorch lacks
costs one pane, which says so.
"""
