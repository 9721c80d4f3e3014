"""From prims to groups of loops: which values are stored, in what layout, and which share a kernel."""
