"""numba.cuda kernels, each declared as the twin of a CPU kernel, and the host's side of running them."""
