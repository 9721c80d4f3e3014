"""Building generated kernels, and running a graph's plan."""
