"""The grouped GEMM of a mixture of experts: its `op`, and its routines on a `cpu` and on a `gpu`."""
