"""From fusion groups to Triton and C++, through one loop IR."""
