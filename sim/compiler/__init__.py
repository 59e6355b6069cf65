"""How kernels are compiled: numba's options, the kernel cache, intrinsics and SIMD."""
