"""Running code under either engine to get a report, and again on copies.

The package cannot be called `explain`: importing it would put it in the place of the function `compiler_lab.explain`.
"""
