"""numba.cuda kernels. Each has the module, the name and the arguments of the CPU kernel that it stands for."""
