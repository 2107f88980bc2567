"""Routines: other ways to make a library call on a CPU. The tuner picks one for each shape.

Products, convolutions and attention fit no kernel family, so ours are written by hand in C++, and compiled
for the user's processor when they are first needed. All sum in fp32 and round once, as ATen's do.

offers        which candidates suit a call
native        compiles and calls the C++
product       matrix products; `product.cpp` runs them, on `tiles.h` and `matrix.h`
convolution   convolutions as products on a patch matrix, or through `depthwise.cpp`
winograd      3x3 convolutions with fewer multiplications, in `winograd.cpp`
attention     `attention.cpp`, forward and backward
loss_head     a linear layer and its cross-entropy, in chunks of rows
borrowed      torch's own routines, called in ways that eager does not call them
"""

from .offers import Routines

__all__ = ["Routines"]
