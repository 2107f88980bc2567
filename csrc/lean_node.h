// Most of the code that `torch::autograd::Function` instantiates serves compiled autograd, which cannot trace our
// nodes. Leaving it out saves seconds of the build.

#pragma once

#include <torch/csrc/autograd/custom_function.h>

// Use it at global scope, before the function's first `apply`. Compiled autograd then raises at the node.
#ifdef AG_LEAN_NODES
#define AG_WITHOUT_COMPILED_AUTOGRAD(Function)                                           \
  template <>                                                                            \
  void torch::autograd::CppNode<Function>::compiled_args(CompiledNodeArgs& args) const { \
    Node::compiled_args(args);                                                           \
  }                                                                                      \
  template <>                                                                            \
  torch::autograd::variable_list torch::autograd::CppNode<Function>::apply_with_saved(   \
      const variable_list& inputs, SwapSavedVariables& saved) {                          \
    return Node::apply_with_saved(inputs, saved);                                        \
  }
#else
#define AG_WITHOUT_COMPILED_AUTOGRAD(Function)
#endif
