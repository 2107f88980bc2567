"""Compiles nn.RNN, nn.GRU and nn.LSTM on a CPU.

`layers` makes each layer and direction one `op` that holds the loop over time. The GEMMs that need no loop
stay outside it, unless the layer is small. `loops` is that op in torch's terms, and `recurrence.cpp` is its
routine, in which the cell is the epilogue of each time step's GEMM.
"""
