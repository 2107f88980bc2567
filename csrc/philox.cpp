// Asks of a GPU's generator two things that Python cannot: what ATen's kernels ask, and what cuDNN's RNNs do.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/add.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <mutex>

#if __has_include(<ATen/cuda/CUDAGeneratorImpl.h>)
#include <ATen/cuda/CUDAGeneratorImpl.h>

namespace agspeed {
namespace {

using Reserve = at::PhiloxCudaState (*)(c10::GeneratorImpl*, uint64_t);

// We do not link to `CUDAGeneratorImpl::philox_cuda_state`, so that this library builds and loads without CUDA.
Reserve find_philox_cuda_state() {
  for (const char* name : {"libtorch_cuda.so", "libtorch_hip.so"}) {
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) {
      return reinterpret_cast<Reserve>(dlsym(library, "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"));
    }
  }
  return nullptr;
}

// Returns the seed and the offset, on the device. Each thread gets its share of the numbers, `unroll` at a time.
std::tuple<at::Tensor, at::Tensor> philox_state(int64_t numbers, int64_t threads, int64_t unroll, at::Device device) {
  static const Reserve reserve = find_philox_cuda_state();
  TORCH_CHECK_NOT_IMPLEMENTED(reserve, "this torch does not share a GPU's generator");
  TORCH_CHECK(device.is_cuda(), "only a GPU's generator has a Philox state");
  const c10::DeviceGuard guard(device);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const int64_t turns = (numbers + threads * unroll - 1) / (threads * unroll);
  std::unique_lock lock(generator.mutex());
  const auto state = reserve(generator.unsafeGetGeneratorImpl(), turns * unroll);
  lock.unlock();

  const auto options = at::TensorOptions(at::kLong).device(device);
  if (!state.captured_) {
    const auto scalar = [&](uint64_t bits) { return at::full({}, static_cast<int64_t>(bits), options); };
    return {scalar(state.seed_.val), scalar(state.offset_.val)};
  }
  // Each replay of the CUDA graph fills in these two before it starts.
  const auto scalar = [&](int64_t* data) { return at::from_blob(data, {}, [](void*) {}, options, device); };
  return {scalar(state.seed_.ptr), at::add(scalar(state.offset_.ptr), static_cast<int64_t>(state.offset_intragraph_))};
}

// Whether the generator's state has been set since the last call. If so, cuDNN's RNNs seed their dropout anew.
bool reset_rnn_state(at::Device device) {
  TORCH_CHECK(device.is_cuda(), "only a GPU's generator seeds cuDNN");
  return at::globalContext().defaultGenerator(device).get<at::CUDAGeneratorImpl>()->reset_rnn_state();
}

}  // namespace

// `_ops/dropout/gpu.py` defines the op.
TORCH_LIBRARY_IMPL(agspeed_graph, CompositeExplicitAutograd, m) {
  m.impl("philox_state", TORCH_FN(philox_state));
}

TORCH_LIBRARY_FRAGMENT(agspeed, m) {
  m.def("reset_rnn_state(Device device) -> bool", &reset_rnn_state);
}

}  // namespace agspeed
#endif
