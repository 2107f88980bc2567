"""The intermediate representation. It knows nothing of torch.

sizes     integers that may be symbolic, for dynamic shapes
formulas  what the executor computes from them
index     affine functions of loop axes and of computed positions
values    the interned expression DAG
kernel    a list of stores: what one launch computes
plan      the loop nest that computes it
program   kernel launches and library calls over buffers
listing   a program as text
"""
