// Lets one thread draw from a CPU generator of its own, where torch would use the process's.
//
// A dry run must leave the process's generator as it was, and saving and restoring that would rewind it
// under every other thread. Each random op on a CPU ends in one that takes an optional generator, so we fill
// that in. A dispatch mode could too, but it slows what a benchmark times, and fails Dynamo's guards.

#include "generator.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <optional>

namespace agspeed {
namespace {

// On every call's path, just above the device's kernel. ATen uses it only for factories.
constexpr auto kKey = c10::DispatchKey::BackendSelect;

thread_local std::optional<at::Generator> own_generator;

std::optional<int> generator_position(const c10::OperatorHandle& op) {
  return op.schema().argumentIndexWithName("generator");
}

void fill_in_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (own_generator && keys.highestBackendKey() == c10::BackendComponent::CPUBit) {
    c10::IValue& given = torch::jit::peek(*stack, *generator_position(op), op.schema().arguments().size());
    if (given.isNone() || given.toGenerator() == at::globalContext().defaultGenerator(at::kCPU)) {
      given = *own_generator;
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

}  // namespace

at::Generator current_generator() {
  return own_generator.value_or(at::globalContext().defaultGenerator(at::kCPU));
}

TORCH_LIBRARY_FRAGMENT(agspeed, m) {
  m.def("draw_from(Generator? generator) -> ()", [](std::optional<at::Generator> generator) {
    own_generator = std::move(generator);
  });
}

TORCH_LIBRARY_IMPL(aten, BackendSelect, m) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == "aten" ? dispatcher.findSchema(name) : std::nullopt;
    if (op && generator_position(*op) && !op->hasKernelForDispatchKey(kKey)) {
      m.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&fill_in_generator>());
    }
  }
}

}  // namespace agspeed
