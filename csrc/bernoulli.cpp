// The mask that `Tensor.bernoulli_(p)` draws on a CPU, from the same generator, with vector instructions.
//
// Some builds of torch draw from MKL, so each kind of mask is compared with ATen's before its first use, and is left
// to ATen if it differs.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_permuted.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "generator.h"
#include "twister.h"

namespace agspeed {
namespace {

// `order` lists the dimensions from the outermost in memory to the innermost.
at::Tensor by_us(at::IntArrayRef size, at::IntArrayRef order, double probability, at::Generator generator) {
  const at::Tensor mask = at::empty_permuted(size, order, at::kBool);
  if (mask.numel()) {
    const std::scoped_lock lock(generator.mutex());
    auto* const source = generator.get<at::CPUGeneratorImpl>();
    at::mt19937 engine = source->engine();
    at::mt19937_data_pod data = engine.data();
    draw_bernoulli(static_cast<uint8_t*>(mask.mutable_data_ptr()), mask.numel(), probability, data);
    engine.set_data(data);
    source->set_engine(engine);
  }
  return mask;
}

at::Tensor by_aten(
    at::IntArrayRef size, at::IntArrayRef order, double probability, at::ScalarType dtype, at::Generator generator) {
  return at::empty_permuted(size, order, dtype).bernoulli_(probability, generator).to(at::kBool);
}

// The masks go from one element to more than ATen would give a single thread, and begin at odd and even words.
bool agrees_with_aten(at::ScalarType dtype, bool is_contiguous) {
  const at::Generator ours = at::detail::createCPUGenerator(1), theirs = at::detail::createCPUGenerator(1);
  const int64_t order[] = {!is_contiguous, is_contiguous};
  return std::ranges::all_of(std::array<int64_t, 4>{1, 3, 30, 200}, [&](int64_t side) {
    ours.get<at::CPUGeneratorImpl>()->random(), theirs.get<at::CPUGeneratorImpl>()->random();
    return by_us({side, side}, order, 0.7, ours).equal(by_aten({side, side}, order, 0.7, dtype, theirs)) &&
           ours.get_state().equal(theirs.get_state());
  });
}

bool is_checked(at::ScalarType dtype, bool is_contiguous) {
  thread_local std::map<std::pair<at::ScalarType, bool>, bool> verdicts;  // A fork could leave a shared lock held.
  const auto known = verdicts.find({dtype, is_contiguous});
  return known != verdicts.end() ? known->second
                                 : verdicts[{dtype, is_contiguous}] = agrees_with_aten(dtype, is_contiguous);
}

at::Tensor bernoulli_mask(
    at::IntArrayRef size, at::IntArrayRef order, double probability, at::ScalarType dtype, at::Device) {
  return is_checked(dtype, std::ranges::is_sorted(order))
             ? by_us(size, order, probability, current_generator())
             : by_aten(size, order, probability, dtype, current_generator());
}

}  // namespace

// `_ops/dropout` defines the op.
TORCH_LIBRARY_IMPL(agspeed_graph, CompositeExplicitAutograd, m) {
  m.impl("bernoulli_mask", TORCH_FN(bernoulli_mask));
}

TORCH_LIBRARY_FRAGMENT(agspeed, m) {
  m.def("generates_masks(ScalarType dtype, bool is_contiguous) -> bool", is_checked);
}

}  // namespace agspeed
