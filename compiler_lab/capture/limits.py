"""How much capture takes on. Each limit is above what real models need. What passes one is a break, and says so."""

MOST_FRAMES = 400  # Inlined at once. Eager itself runs out of stack at about 240 nested modules.
MOST_TURNS = 20_000  # Of the loops in one frame.
MOST_NODES = 40_000  # Tensor operations in one graph. One that gives several tensors counts once for each.
FEWEST_IN_A_TURN = 4  # Of those, for the body of a loop that passes a limit to be compiled by itself.
MOST_ITEMS = 10_000  # Of a tuple from outside that is not constant. All are read and guarded at once.
MOST_INSTRUCTIONS = 5_000_000  # Interpreted for one graph.
RECOMPILE_LIMIT = 8  # Segments from a function's start.
RESUMES_FOR_A_START = 4  # Times as many from a break, since a loop over different layers passes through it for all.


def passed(turns: int, nodes: int, instructions: int) -> str | None:
    """The limit that these counts are past, in words."""
    if turns > MOST_TURNS:
        return f"the limit of {MOST_TURNS:,} iterations in one function"
    if nodes > MOST_NODES:
        return f"the limit of {MOST_NODES:,} tensor operations in one graph"
    if instructions > MOST_INSTRUCTIONS:
        return f"the limit of {MOST_INSTRUCTIONS:,} interpreted instructions for one graph"
    return None
