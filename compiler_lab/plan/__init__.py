"""From kernels and library calls to buffers, and to the Python function that calls them."""
