// The kernels that are registered under torch's CUDA dispatch key.
#pragma once
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include "graphs.h"
#include "twins.h"

namespace simulated {
using Visitor = std::function<void(const Tensor&)>;

void visit(const IValue& value, const Visitor& visitor) {
  if (value.isTensor() && value.toTensor().defined()) visitor(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) visit(item, visitor);
}

IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapped(item, change));
  return list;
}

enum Flags { WAITS = 1, SAME_DEVICE = 2, INDEXES = 4, FOREACH = 8, METADATA = 16, NONDETERMINISTIC = 32 };

// What the running kernel has asked for, beside its outputs.
thread_local int64_t workspace = 0;

// Checks a call as CUDA would, and runs it on the CPU.
struct Kernel final : c10::OperatorKernel {
  int flags;
  std::optional<c10::OperatorHandle> replacement;

  Kernel(int flags, std::optional<c10::OperatorHandle> replacement)
      : flags(flags), replacement(replacement) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    const auto& arguments = op.schema().arguments();
    const std::string& name = op.schema().name();
    Stack given(stack->end() - arguments.size(), stack->end());
    std::optional<Device> device;
    bool is_mixed = false;
    for (const IValue& value : given) {
      visit(value, [&](const Tensor& t) {
        if (t.is_cuda() && !device) device = t.device();
      });
      if (value.isDevice() && value.toDevice().is_cuda())
        device = Device(kCUDA, index_of(value.toDevice().index()));
    }
    TORCH_CHECK(device, "Expected a 'cpu' device type for generator but found 'cuda' (in ", name, ")");
    c10::DeviceGuard on_device(*device);
    for (const IValue& value : given)
      visit(value, [&](const Tensor& t) { is_mixed |= t.device() != *device; });
    // Views need no kernel, and mixed lists take the slow path of one kernel a tensor.
    if (flags & METADATA || (flags & FOREACH && is_mixed))
      return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    if (is_mixed) check_devices(op.schema(), given, *device);
    if (flags & INDEXES) check_indices(name, given);
    if (flags & WAITS) host_waits(name);
    if (flags & NONDETERMINISTIC) at::globalContext().alertNotDeterministic(name);

    Graph* graph = capture();
    std::vector<std::pair<size_t, at::Generator>> generators;
    Twins twins;
    Stack values;
    for (size_t i = 0; i < given.size(); i++) {
      if (graph)
        visit(given[i], [&](const Tensor& t) {
          note_use(*graph, t, op.schema().is_mutable({c10::SchemaArgType::input, i}), name);
        });
      auto optional = arguments[i].type()->cast<c10::OptionalType>();
      if (optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType) {
        bool is_given = given[i].isGenerator() && given[i].toGenerator().defined();
        generators.emplace_back(i, is_given ? given[i].toGenerator() : state.generators[current]);
        TORCH_CHECK(generators.back().second.device().is_cuda(),
                    "Expected a 'cuda' device type for generator but found 'cpu'");
      }
      if (given[i].isDevice()) given[i] = Device(c10::kCPU);
      values.push_back(mapped(given[i], [&](const Tensor& t) { return twins.to_host(t); }));
    }
    auto run = [handle = replacement.value_or(op), generators](Stack values) {
      for (auto& [i, generator] : generators)
        values[i] = at::detail::createCPUGenerator(next_seed(generator));
      BelowDispatch below;
      handle.callBoxed(values);
      return values;
    };
    workspace = 0;
    Stack on_cpu = run(std::move(values)), results;
    state.launches++, state.tick++;
    twins.take_over_resizes();
    for (const IValue& value : on_cpu)
      results.push_back(mapped(value, [&](const Tensor& t) { return twins.to_device(t); }));
    if (workspace) count_workspace(workspace);
    if (graph) record(*graph, run, given, results);
    stack->resize(stack->size() - given.size());
    stack->insert(stack->end(), results.begin(), results.end());
  }

  static void record(Graph& graph, std::function<Stack(Stack)> run, Stack inputs, const Stack& results) {
    BelowDispatch below;
    Twins twins;
    std::vector<Tensor> outputs;
    // A number from the host is fixed at the capture.
    auto frozen = [&](const Tensor& t) {
      return t.is_cuda() || t.unsafeGetTensorImpl()->is_wrapped_number() ? twins.to_host(t) : t.clone();
    };
    for (IValue& value : inputs) value = mapped(value, frozen);
    for (const IValue& value : results)
      visit(value, [&](const Tensor& t) { outputs.push_back(twins.to_host(t)); });
    graph.kernels.push_back([=] {
      auto output = outputs.begin();
      for (const IValue& value : run(inputs))
        visit(value, [&](const Tensor& t) {
          if (t.data_ptr() != output->data_ptr()) output->copy_(t);
          ++output;
        });
    });
  }

  void check_devices(const c10::FunctionSchema& schema, const Stack& given, Device device) const {
    for (size_t i = 0; i < given.size(); i++)
      visit(given[i], [&](const Tensor& t) {
        if (t.device() == device || (flags & INDEXES && i == 1 && t.is_cpu())) return;
        const auto& argument = schema.arguments()[i];
        bool is_number = t.is_cpu() && t.dim() == 0 && !schema.is_mutable({c10::SchemaArgType::input, i});
        TORCH_CHECK(is_number && (!(flags & SAME_DEVICE) || argument.kwarg_only()),
                    "Expected all tensors to be on the same device, but found at least two devices, ", device,
                    " and ", t.device(), "! (when checking argument ", argument.name(), " of ", schema.name(),
                    ")");
      });
  }

  static void check_indices(const std::string& name, const Stack& given) {
    bool puts_number = given.size() > 2 && given[2].isTensor() && given[2].toTensor().is_cpu(),
         has_mask = false, has_host = false;
    int count = 0;
    visit(given[1], [&](const Tensor& t) {
      count++, has_mask |= t.dtype() == at::kBool, has_host |= t.is_cpu() && t.dim();
    });
    if (puts_number && has_mask && count == 1 && !has_host) return;  // which is a masked_fill
    if (has_mask || has_host || puts_number)
      host_waits(name + (has_mask ? " with a mask" : " with a tensor on the host"));
  }
};

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) return to;
  c10::DeviceGuard on_device(to.is_cuda() ? to.device() : from.device());
  BelowDispatch below;
  Twins twins;
  Tensor target = twins.to_host(to), source = twins.to_host(from);
  if (!to.numel()) return to;
  const Tensor& host = to.is_cuda() ? from : to;
  bool is_async = host.is_cuda() || (non_blocking && is_pinned(host.data_ptr()));
  if (!is_async && (!non_blocking || to.is_cpu() || capture()))
    host_waits(to.is_cpu() ? "copy to the host" : "blocking copy from the host");
  state.launches++, state.tick++;
  if (Graph* graph = capture()) {
    note_use(*graph, to, true, "copy_"), note_use(*graph, from, false, "copy_");
    graph->kernels.push_back([=] { target.copy_(source); });
  } else if (to.is_cpu() && is_async && to.is_contiguous() && to.dtype() == from.dtype()) {
    Download download{state.tick, laid_out_like(to, to.storage(), c10::DispatchKey::CPU), source.clone()};
    memset(to.data_ptr(), 0xff, to.nbytes());
    Lock lock(state.mutex);
    return state.downloads.push_back(std::move(download)), to;
  } else if (from.is_cpu() && is_async) {
    Lock lock(state.mutex);  // the stream orders this copy after a download into the same memory
    for (auto& each : state.downloads)
      if (each.to.is_alias_of(from)) each.to.copy_(each.values);
  }
  return target.copy_(source), to;
}

template <class T>
using Maybe = std::optional<T>;
const c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);

Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<Device> device,
             Maybe<bool> pin, Maybe<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on_device(*device);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> dtype,
                     Maybe<at::Layout>, Maybe<Device> device, Maybe<bool>) {
  c10::DeviceGuard on_device(*device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const Maybe<Tensor>& mask, double dropout, bool is_causal, Maybe<double>,
                         bool enable_gqa) {
  py::gil_scoped_acquire gil;
  return state.choose_attention(query, key, value, mask, dropout, is_causal, enable_gqa).cast<int64_t>();
}
}  // namespace simulated
