"""nn.RNN, nn.GRU and nn.LSTM on a CPU.

`layers` splits each into large products and, for each layer and direction, one `op` that holds the loop over
time. `loops` is that op in torch's terms, and `recurrence.cpp` is its routine.
"""
