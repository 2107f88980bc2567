"""Spares a CPU's GEMMs the rows of forward that reach no result, such as a classifier's padding.

derivative  says whether dead rows are sure to get a gradient of zero, which all the rest relies on
liveness    finds, from the results backwards, which elements of each tensor are live
regions     describes those elements in a way that survives views
masks       builds the masks, and zeroes the dead rows ahead of each GEMM, which then leaves them out
"""
