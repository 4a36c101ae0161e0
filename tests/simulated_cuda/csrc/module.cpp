// A CUDA backend for a CPU build of torch: tensors are on `cuda:N`, and their memory is the host's.
// It is one translation unit, because parsing torch's headers takes most of the build.
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "kernels.h"
#include "nccl.h"
#include "streams.h"

namespace simulated {
torch::Library& library() {
  static auto* kernels =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  return *kernels;
}

void set_devices(int count, int64_t bytes) {
  state.count = count;
  for (Card& card : state.cards) card.limit = bytes;
}

void install(py::object on_wait, py::object attention) {
  if (!on_wait.is_none()) state.on_wait = on_wait;
  state.choose_attention = attention;
  for (int i = 0; i < kMostDevices; i++) state.generators.push_back(at::make_generator<Generator>(i));
  c10::impl::device_guard_impl_registry[size_t(kCUDA)].store(&guard);
  c10::SetAllocator(kCUDA, &allocator);
  at::setHostAllocator(kCUDA, &pinned_allocator);
  // Importing torch has already made the hooks of a build without CUDA, so ours take their place in memory.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  library().impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("copy_", copy);
  library().impl("record_stream", [](Tensor&, Stream) {});
}

void add_kernel(const std::string& name, int flags, const std::string& replacement) {
  Maybe<c10::OperatorHandle> handle;
  if (!replacement.empty()) handle = c10::Dispatcher::singleton().findSchemaOrThrow(replacement.c_str(), "");
  library().impl(name.c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(flags, handle)));
}

PYBIND11_MODULE(_simulated_cuda, module) {
  using Released = py::call_guard<py::gil_scoped_release>;
  module.def("install", install).def("add_kernel", add_kernel).def("set_devices", set_devices);
  module.def("get_device", [] { return int(current); }).def("set_device", [](int index) {
    current = index_of(index);
  });
  module.def("get_stream", [](int index) { return current_streams[index_of(index)]; });
  module.def("set_stream", [](int index, int64_t id) { current_streams[current = index_of(index)] = id; });
  module.def("is_capturing", [] { return capture() != nullptr; }).def("host_waits", host_waits, Released());
  module.def("default_generator", [](int index) { return state.generators[index]; });
  module.def("next_seed", [] { return next_seed(state.generators[current]); });
  module.def("add_workspace", [](int64_t bytes) { workspace += bytes; });
  module.def("mark_forked", [] { state.is_forked = true; });
  module.def("empty_cache", [] { allocator.emptyCache(); }).def("reset_peaks", [](int index) {
    allocator.resetPeakStats(index);
  });
  module.def("card", [](int index) { return &state.cards[index]; }, py::return_value_policy::reference);
  module.def("resize_storage", [](const Tensor& holder, size_t bytes) {
    c10::DeviceGuard on_device(holder.device());
    const c10::Storage& storage = holder.storage();
    auto data = allocator.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data)), storage.set_nbytes(bytes);
  });
  module.def("counts", [] {
    return std::map<std::string, int64_t>{{"launches", state.launches},
                                          {"waits", state.waits},
                                          {"collectives", state.collectives},
                                          {"exchanged_bytes", state.exchanged_bytes},
                                          {"replays", state.replays}};
  });
  py::class_<Card>(module, "Card")
      .def_readonly("allocated", &Card::allocated)
      .def_readonly("peak", &Card::peak)
      .def_readonly("reserved", &Card::reserved)
      .def_readonly("peak_reserved", &Card::peak_reserved)
      .def_readwrite("limit", &Card::limit)
      .def_readwrite("has_context", &Card::has_context);
  py::class_<Graph>(module, "Graph")
      .def(py::init())
      .def("begin", begin_capture)
      .def("end", end_capture)
      .def("replay", replay, Released());
  bind_nccl(module);
}
}  // namespace simulated
