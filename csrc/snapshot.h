// What a call keeps of a model's weights, in case its forward must run again. That is rare, so they get no
// objects in Python until then.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace agspeed {

struct Snapshot : torch::CustomClassHolder {
  std::vector<at::Tensor> aliases;  // Each shares its tensor's memory and count of writes, and has no history.
  std::vector<int64_t> versions;

  // Python holds it in a capsule and names it by its address, as it does a run.
  static std::tuple<c10::IValue, int64_t> take(const std::vector<at::Tensor>& tensors) {
    const auto snapshot = c10::make_intrusive<Snapshot>();
    for (const at::Tensor& tensor : tensors) {
      snapshot->aliases.push_back(tensor.tensor_data());
      snapshot->versions.push_back(tensor.is_inference() ? 0 : tensor._version());
    }
    return {c10::IValue::make_capsule(snapshot), reinterpret_cast<int64_t>(snapshot.get())};
  }

  static std::tuple<std::vector<at::Tensor>, std::vector<int64_t>> open(int64_t address) {
    const Snapshot& snapshot = *reinterpret_cast<const Snapshot*>(address);
    return {snapshot.aliases, snapshot.versions};
  }
};

}  // namespace agspeed
