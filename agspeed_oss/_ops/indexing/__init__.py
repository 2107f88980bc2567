"""Ops that address a tensor by the contents of another, or at positions that they compute.

selection      which elements an op means, and the check of its indices
gathers        reading them
scatters       writing to them, or accumulating there
bags           `EmbeddingBag`, as a gather that feeds a scatter
rearranging    flipping, rolling and padding
interpolation  the kernels of `resampling`
"""
