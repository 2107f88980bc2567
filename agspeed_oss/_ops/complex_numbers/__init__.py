"""Complex numbers, as pairs of reals. The compiler sees only real ops, and fuses them around ATen's FFT.

rewrite.py    the pass, which keeps real and imaginary parts apart between library calls
formulas.py   what each complex op does to the parts
views.py      what each view of a complex tensor is of its real view
op.py         the op that joins two parts in memory
"""
