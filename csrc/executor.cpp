// The executor, as Python sees it: `torch.classes.agspeed_executor`.
//
// field.h          reads what Python sends
// numbers.h        computes from a call's sizes all that depends on them
// program.h        a program, as data
// launch.h         a Triton kernel's launch, through the driver
// thunk.h          what runs an instruction: compiled code, a launch, an ATen op, or Python
// memory.h         a program at known sizes, and its buffers
// run.h            one run of it
// autograd_node.h  a forward and a backward program, as a node of autograd's graph
// native_calls.cpp that node, as Python sees it
// step.h           a whole training step, and its guards
// checksums.h      what a call keeps of a batch that is too large to copy
// snapshot.h       and of the weights

#include <torch/custom_class.h>
#include <torch/library.h>

#include "checksums.h"
#include "run.h"
#include "snapshot.h"
#include "step.h"

namespace agspeed {

void register_native_calls(torch::Library& m);

namespace {

// Python handles signals, so a run yields to it this often, and Ctrl-C is prompt.
constexpr auto kTimeSlice = std::chrono::milliseconds(50);

using BindingPointer = c10::intrusive_ptr<Binding>;

// Python holds the run in a capsule, and names it by its address. For an object of a class, torch would import a
// module in each call, and as an argument it would answer `__torch_function__` with a C++ exception.
std::tuple<c10::IValue, int64_t> start(const BindingPointer& binding, const Tensors& inputs) {
  const auto run = c10::make_intrusive<Run>(binding, inputs);
  return {c10::IValue::make_capsule(run), reinterpret_cast<int64_t>(run.get())};
}

std::tuple<int64_t, Tensors> advance(const BindingPointer&, int64_t run, bool is_observed) {
  return reinterpret_cast<Run*>(run)->advance(is_observed, Clock::now() + kTimeSlice);
}

void provide(const BindingPointer&, int64_t run, const Tensors& results) {
  reinterpret_cast<Run*>(run)->provide(results);
}

}  // namespace

// Looking up a method costs Python more than calling it, so a run's methods are on its binding, which lasts.
TORCH_LIBRARY_FRAGMENT(agspeed_executor, m) {
  m.class_<Thunk>("Thunk")
      .def_static("in_python", &Thunk::in_python)
      .def_static("calling", &Thunk::calling)
      .def_static("copying", &Thunk::copying)
      .def_static("in_passes", &Thunk::in_passes)
      .def_static("launching", &Thunk::launching)
      .def("at", &Thunk::at)
      .def("run", &Thunk::run_on);
  m.class_<SharedProgram>("Program").def(torch::init<std::vector<int64_t>, c10::IValue>());
  m.class_<Run>("Run").def_static("script_clock", &Clock::script);
  m.class_<Binding>("Binding")
      .def(
          torch::init<
              c10::intrusive_ptr<SharedProgram>, std::vector<int64_t>, std::vector<c10::intrusive_ptr<Thunk>>>())
      .def("install", &Binding::install)
      .def("symbols", &Binding::symbols)
      .def("start", start)
      .def("advance", advance)
      .def("provide", provide);
  m.def("checksums(Tensor tensor) -> Tensor", torch::dispatch(c10::DispatchKey::CPU, &checksums));
  m.class_<Snapshot>("Snapshot").def_static("take", &Snapshot::take).def_static("open", &Snapshot::open);
  m.class_<Guards>("Guards").def(torch::init<TensorList, c10::IValue>()).def("gather", &Guards::gather);
  m.class_<NativeStep>("NativeStep")
      .def(torch::init<c10::intrusive_ptr<Guards>, BindingPointer, c10::IValue>())
      .def("take", &NativeStep::take);
  register_native_calls(m);
}

}  // namespace agspeed
