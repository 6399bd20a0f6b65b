"""The cost model that chooses matmul kernels: measure, fit, choose. It sees descriptions and timings only."""
