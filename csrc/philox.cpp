// Moves a GPU's generator in two ways that Python cannot: as ATen's kernels do, and back again.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/add.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <c10/core/DeviceGuard.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <mutex>
#include <optional>

#if __has_include(<ATen/cuda/detail/PhiloxCudaStateRaw.cuh>)
#include <ATen/cuda/detail/PhiloxCudaStateRaw.cuh>

namespace agspeed {
namespace {

// Finds a method of `CUDAGeneratorImpl`. We do not link to it, so that this library builds and loads without CUDA.
template <typename Result>
auto method(const char* symbol) -> Result (*)(c10::GeneratorImpl*, uint64_t) {
  for (const char* name : {"libtorch_cuda.so", "libtorch_hip.so"}) {
    if (void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) {
      return reinterpret_cast<Result (*)(c10::GeneratorImpl*, uint64_t)>(dlsym(library, symbol));
    }
  }
  return nullptr;
}

// Returns the seed and the offset, on the device. Each of the threads gets its share of the numbers, four at a time.
std::tuple<at::Tensor, at::Tensor> philox_state(int64_t numbers, int64_t threads, at::Device device) {
  static const auto reserve = method<at::PhiloxCudaState>("_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm");
  TORCH_CHECK_NOT_IMPLEMENTED(reserve, "this torch does not share a GPU's generator");
  TORCH_CHECK(device.is_cuda(), "only a GPU's generator has a Philox state");
  const c10::DeviceGuard guard(device);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  std::unique_lock lock(generator.mutex());
  const auto state = reserve(generator.unsafeGetGeneratorImpl(), (numbers + 4 * threads - 1) / (4 * threads) * 4);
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

// Gives the device's generator the state of `saved`. Torch's own setters would also make cuDNN's recurrent layers
// seed their dropout anew, and all later numbers would then differ from eager's.
void restore_generator(at::Generator saved) {
  static const auto set_offset = method<void>("_ZN2at17CUDAGeneratorImpl28set_philox_offset_per_threadEm");
  at::Generator generator = at::globalContext().defaultGenerator(saved.device());
  const std::scoped_lock lock(generator.mutex());
  if (set_offset && saved.device().is_cuda() && generator.current_seed() == saved.current_seed()) {
    set_offset(generator.unsafeGetGeneratorImpl(), saved.get_offset());
  } else {
    generator.set_state(saved.get_state());
  }
}

}  // namespace

// `_ops/dropout/gpu.py` defines the op.
TORCH_LIBRARY_IMPL(agspeed_graph, CompositeExplicitAutograd, m) {
  m.impl("philox_state", TORCH_FN(philox_state));
}

TORCH_LIBRARY_FRAGMENT(agspeed, m) {
  m.def("restore_generator(Generator? saved) -> ()", [](std::optional<at::Generator> saved) {
    restore_generator(saved.value());
  });
}

}  // namespace agspeed
#endif
