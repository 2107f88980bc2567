// Exports `void name(const Problem&, Scratch*, pointers...)` with the signature that the executor calls.
// The routine also defines `name_prepare`, as kernel.h describes.

namespace ag {

template <class Pointer, class... Rest, class Function>
void with_pointers(void* const* pointers, Function function) {
  const auto first = static_cast<Pointer>(*pointers);
  if constexpr (sizeof...(Rest) == 0) function(first);
  else with_pointers<Rest...>(pointers + 1, [&](Rest... rest) { function(first, rest...); });
}

template <class Problem, class Scratch, class... Pointers>
Failure call(void (*routine)(const Problem&, Scratch*, Pointers...), void* const* pointers, const void* problem,
             void* scratch) {
  with_pointers<Pointers...>(pointers, [&](Pointers... typed) {
    routine(*static_cast<const Problem*>(problem), static_cast<Scratch*>(scratch), typed...);
  });
  return {};
}

#define AG_EXPORT(name)                                                                          \
  extern "C" Failure name##_entry(void* const* pointers, const void* problem, void* scratch) { \
    return call(name, pointers, problem, scratch);                                               \
  }

}  // namespace ag
