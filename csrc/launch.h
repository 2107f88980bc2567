// Launches a Triton kernel through the GPU's driver. `_targets/gpu/launch.py` describes the launch.
//
// Python finds the driver's functions, so this builds without CUDA's or ROCm's headers, and links to neither.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "numbers.h"

namespace agspeed {

// CUDA and HIP give these the same signatures. Each returns 0 if it succeeds.
struct Driver {
  int (*launch_kernel)(
      void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
      unsigned block_z, unsigned shared_bytes, void* stream, void** arguments, void** extra);
  int (*get_error_string)(int error, const char** text);
  int (*get_stream)(int device, void** stream);  // It is torch's, and gives the current one.
  int (*get_context)(void** context);            // These two are null on HIP, which has no contexts to mind.
  int (*set_context)(void* context);

  static Driver read(Field f) {
    return {
        f[0].pointer<decltype(launch_kernel)>(), f[1].pointer<decltype(get_error_string)>(),
        f[2].pointer<decltype(get_stream)>(), f[3].pointer<decltype(get_context)>(),
        f[4].pointer<decltype(set_context)>()};
  }

  // A new thread, such as autograd's, has no context until one of torch's calls happens to need it.
  int ensure_context(void* context) const {
    void* current = nullptr;
    return !get_context || (get_context(&current) == 0 && current) ? 0 : set_context(context);
  }

  const char* describe(int error) const {
    const char* text = nullptr;
    return get_error_string(error, &text) == 0 && text ? text : "unknown error";
  }
};

// Where an argument stops fitting the usual binary.
struct Limits {
  int64_t alignment;      // Of pointers in bytes, and of sizes in elements.
  int64_t narrow_reach;   // Of 32-bit indices.
  int64_t buffer_reach;   // Of a storage, in bytes.
  int64_t most_programs;  // In a grid.

  static Limits read(Field f) {
    return {f[0], f[1], f[2], f[3]};
  }
};

// What a binary may take for granted. Arguments are counted as the kernel takes them: pointers, and then sizes.
struct Assumptions {
  int64_t device;
  bool narrow;
  std::vector<int64_t> unaligned, vast;

  bool operator==(const Assumptions&) const = default;
};

struct Binary {
  void *function, *context;
  unsigned threads, shared_bytes;
};

// A kernel's binaries. Python compiles and loads each when a launch first needs it.
class Binaries {
 public:
  explicit Binaries(int64_t launcher) : launcher_(launcher) {}

  Binary find(const Assumptions& assumptions) {
    std::unique_lock lock(mutex_);
    for (const auto& [assumed, binary] : loaded_) {
      if (assumed == assumptions) {
        return binary;
      }
    }
    lock.unlock();  // Python needs the GIL, and the thread that has it may be waiting here.
    const Binary binary = load(assumptions);
    lock.lock();
    return loaded_.emplace_back(assumptions, binary).second;
  }

 private:
  Binary load(const Assumptions& assumed) const {
    const c10::impl::ExcludeDispatchKeyGuard no_mode_needs_to_know(c10::python_ks);
    torch::jit::Stack stack{launcher_, assumed.device, assumed.narrow, assumed.unaligned, assumed.vast};
    c10::Dispatcher::singleton().findSchemaOrThrow("agspeed_executor::load_binary", "").callBoxed(stack);
    const auto integer = [&](size_t n) { return static_cast<unsigned>(stack.at(n).toInt()); };
    return {Field(stack.at(0)).pointer<void*>(), Field(stack.at(1)).pointer<void*>(), integer(2), integer(3)};
  }

  const int64_t launcher_;
  std::vector<std::pair<Assumptions, Binary>> loaded_;
  std::mutex mutex_;
};

struct Operand {
  void* address;
  size_t storage_bytes;
};
using Operands = c10::SmallVector<Operand, 16>;

// One configuration of a kernel. It allocates nothing on the device and waits for nothing, so a CUDA graph can
// capture it.
struct Launch {
  std::string name;
  Driver driver;
  Limits limits;
  std::vector<Number> sizes;  // Its arguments after the pointers.
  std::vector<Number> reach;  // These bound every integer that it forms to find an element.
  Number programs;
  std::optional<at::Scalar> initial;  // What the last result is filled with beforehand, as a scatter's is.
  std::shared_ptr<Binaries> binaries;

  static Launch read(Field f) {
    return {f[0].value().toStringRef(), f[1], f[2], f[3].each<Number>(), f[4].each<Number>(), f[5],
            f[6].value().toOptional<at::Scalar>(), std::make_shared<Binaries>(f[7].value().toInt())};
  }

  void check_grid(const Numbers& numbers) const {
    const int64_t count = numbers.at(programs);
    TORCH_CHECK(count <= limits.most_programs, name, " needs ", count, " programs, more than a grid can hold");
  }

  void run(const Operands& operands, const Numbers& numbers, at::Device device) const {
    if (numbers[programs] <= 0) {
      return;
    }
    const c10::DeviceGuard on_its_device(device);
    const Binary binary = binaries->find(what_holds(operands, numbers, device));

    c10::SmallVector<const void*, 24> arguments;
    for (const Operand& operand : operands) {
      arguments.push_back(&operand.address);
    }
    for (const Number size : sizes) {
      arguments.push_back(&numbers[size]);  // A binary with 32-bit indices reads the low half, which comes first.
    }
    // Triton appends pointers to its global scratch and its profiler's. Our binaries use neither.
    const void* const no_scratch = nullptr;
    arguments.append(2, &no_scratch);

    void* stream = nullptr;
    TORCH_CHECK(driver.get_stream(device.index(), &stream) == 0, "torch has no current stream on ", device);
    int error = driver.ensure_context(binary.context);
    if (!error) {
      error = driver.launch_kernel(
          binary.function, numbers[programs], 1, 1, binary.threads, 1, 1, binary.shared_bytes, stream,
          const_cast<void**>(arguments.data()), nullptr);
    }
    TORCH_CHECK(!error, "the driver did not launch ", name, ": ", driver.describe(error), " (", error, ")");
  }

 private:
  Assumptions what_holds(const Operands& operands, const Numbers& numbers, at::Device device) const {
    const auto is_narrow = [&](Number bound) { return std::abs(numbers[bound]) <= limits.narrow_reach; };
    Assumptions found{device.index(), std::ranges::all_of(reach, is_narrow)};
    int64_t position = 0;
    for (const Operand& operand : operands) {
      if (reinterpret_cast<uintptr_t>(operand.address) % limits.alignment) {
        found.unaligned.push_back(position);
      }
      if (std::cmp_greater(operand.storage_bytes, limits.buffer_reach)) {
        found.vast.push_back(position);
      }
      ++position;
    }
    for (const Number size : sizes) {
      if (numbers[size] % limits.alignment) {
        found.unaligned.push_back(position);
      }
      ++position;
    }
    return found;
  }
};

}  // namespace agspeed
