"""From prims to prims, by named rules. `simplify.py` has the table."""
