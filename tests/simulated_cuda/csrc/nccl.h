// A process group that refuses what NCCL refuses, and exchanges over gloo.
#pragma once
#include <pybind11/chrono.h>

#include <algorithm>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "twins.h"

namespace simulated {
using namespace c10d;
using Tensors = std::vector<Tensor>;
using WorkPtr = c10::intrusive_ptr<Work>;

struct Done final : Work {
  Tensors outputs;
  c10::intrusive_ptr<c10::ivalue::Future> future;

  explicit Done(Tensors given) : outputs(std::move(given)) {
    std::vector<c10::Device> devices;
    if (!outputs.empty()) devices.push_back(outputs[0].device());
    future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    future->markCompleted(outputs);
    finish();
  }

  Tensors result() override { return outputs; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

struct Nccl final : Backend {
  c10::intrusive_ptr<Backend> gloo;
  std::vector<int64_t> identities;  // of this process's GPUs
  std::set<int> connected;

  Nccl(c10::intrusive_ptr<Backend> inner, std::vector<int64_t> identities)
      : Backend(inner->getRank(), inner->getSize()), gloo(inner), identities(identities) {}

  const std::string getBackendName() const override { return "nccl"; }

  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo->getBackendOptions(); }

  void setTimeout(std::chrono::milliseconds timeout) override { gloo->setTimeout(timeout); }

  void setSequenceNumberForGroup() override {}

  uint64_t getSequenceNumberForGroup() override { return gloo->getSequenceNumberForGroup(); }

  void connect(int device) {
    if (!connected.insert(device).second) return;
    Tensor all = at::zeros({size_}, at::kLong);
    all.data_ptr<int64_t>()[rank_] = identities[device];
    Tensors list{all};
    gloo->allreduce(list)->wait();
    TORCH_CHECK_WITH(
        DistBackendError,
        std::set(all.data_ptr<int64_t>(), all.data_ptr<int64_t>() + size_).size() == size_t(size_),
        "NCCL error: ncclInvalidUsage. Duplicate GPU detected: two ranks are on the same CUDA device");
  }

  Tensor host(const Tensor& tensor, bool must_be_contiguous = true) {
    TORCH_CHECK_VALUE(tensor.is_cuda(), "Tensors must be CUDA and dense");
    TORCH_CHECK_VALUE(!must_be_contiguous || tensor.is_contiguous(tensor.suggest_memory_format()),
                      "Tensors must be contiguous");
    static const std::set known{at::kChar, at::kByte,     at::kBool,  at::kInt,   at::kLong,
                                at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
    TORCH_CHECK_TYPE(
        known.count(tensor.scalar_type()),
        "Input tensor data type is not supported for NCCL process group: ", tensor.scalar_type());
    connect(tensor.device().index());
    return on_host(tensor);
  }

  Tensors host(const Tensors& tensors, bool must_be_contiguous = true) {
    Tensors twins;
    for (auto& each : tensors) twins.push_back(host(each, must_be_contiguous));
    return twins;
  }

  std::vector<Tensors> host(const std::vector<Tensors>& lists) {
    return lists.empty() ? lists : std::vector<Tensors>{host(lists[0], false)};
  }

  template <class Options>
  static Options summing(Options options) {
    ReduceOp::RedOpType op = options.reduceOp;
    TORCH_CHECK_VALUE(op != ReduceOp::BAND && op != ReduceOp::BOR && op != ReduceOp::BXOR,
                      "Cannot use a bitwise ReduceOp with NCCL");
    if (op == ReduceOp::AVG) options.reduceOp = ReduceOp::SUM;
    return options;
  }

  // What a rank sends to the others, or receives from them, if each rank has an equal part of the tensor.
  int64_t others_part(const Tensor& whole) const { return whole.nbytes() * (size_ - 1) / size_; }

  // `bytes` pass over a rank's link in one direction, as in NCCL's rings.
  WorkPtr done(WorkPtr work, int64_t bytes, Tensors outputs, ReduceOp::RedOpType op = ReduceOp::SUM) {
    work->wait();
    TORCH_CHECK(!capture(), "simulated CUDA: a collective inside a capture is not modelled");
    state.collectives++, state.exchanged_bytes += size_ > 1 ? bytes : 0;
    if (op == ReduceOp::AVG)
      for (auto& each : outputs) on_host(each).div_(size_);
    return c10::make_intrusive<Done>(outputs);
  }

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& options) override {
    BelowDispatch below;
    auto twins = host(tensors);
    return done(gloo->broadcast(twins, options), tensors[0].nbytes(), tensors);
  }

  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& options) override {
    BelowDispatch below;
    auto twins = host(tensors);
    return done(gloo->allreduce(twins, summing(options)), 2 * others_part(tensors[0]), tensors,
                options.reduceOp);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& options) override {
    for (auto& each : tensors) {
      Tensors one{each};
      allreduce(one, options);
    }
    return c10::make_intrusive<Done>(tensors);
  }

  WorkPtr reduce(Tensors& tensors, const ReduceOptions& options) override {
    BelowDispatch below;
    auto twins = host(tensors);
    return done(gloo->reduce(twins, summing(options)), tensors[0].nbytes(), tensors, options.reduceOp);
  }

  static bool is_uneven(const Tensors& parts) {
    return std::any_of(parts.begin(), parts.end(), [&](auto& one) { return one.sizes() != parts[0].sizes(); });
  }

  // For parts of different sizes, torch has NCCL run one reduce or broadcast for each rank, as one group.
  // Each of them leaves one link of the ring idle, so the busiest link carries all but the smallest part.
  static int64_t all_but_smallest(const Tensors& parts) {
    int64_t total = 0, smallest = parts[0].nbytes();
    for (auto& each : parts) total += each.nbytes(), smallest = std::min<int64_t>(smallest, each.nbytes());
    return total - smallest;
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const AllgatherOptions& options) override {
    BelowDispatch below;
    if (is_uneven(outputs[0])) {
      Tensors parts = host(outputs[0]);
      TORCH_CHECK_VALUE(inputs[0].numel() == parts[rank_].numel(),
                        "Tensor input and output of _broadcast_oop must have the same number of elements");
      parts[rank_].copy_(host(inputs[0]).clone());
      WorkPtr work;
      for (int root = 0; root < size_; root++) {
        Tensors one{parts[root]};
        (work = gloo->broadcast(one, {.rootRank = root}))->wait();
      }
      return done(work, all_but_smallest(parts), outputs[0]);
    }
    auto to = host(outputs);
    auto from = host(inputs);
    return done(gloo->allgather(to, from, options), inputs[0].nbytes() * (size_ - 1), outputs[0]);
  }

  WorkPtr _allgather_base(Tensor& output, Tensor& input, const AllgatherOptions& options) override {
    TORCH_CHECK_TYPE(output.dtype() == input.dtype(),
                     "output tensor must have the same type as input tensor");
    BelowDispatch below;
    auto to = host(output).view(-1), from = host(input).view(-1).clone();
    return done(gloo->_allgather_base(to, from, options), others_part(output), {output});
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const AllgatherOptions& options) override {
    for (size_t i = 0; i < inputs.size(); i++) _allgather_base(outputs[i], inputs[i], options);
    return c10::make_intrusive<Done>(outputs);
  }

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const ReduceScatterOptions& options) override {
    BelowDispatch below;
    Tensors parts = host(inputs[0], is_uneven(inputs[0]));
    TORCH_CHECK_VALUE(outputs[0].numel() == parts[rank_].numel(),
                      "Tensor input and output of _reduce_oop must have the same number of elements");
    WorkPtr work;
    for (int root = 0; root < size_; root++) {
      Tensors one{parts[root].clone()};  // gloo writes to it on every rank
      (work = gloo->reduce(one, {.reduceOp = summing(options).reduceOp, .rootRank = root}))->wait();
      if (root == rank_) host(outputs[0]).copy_(one[0]);
    }
    return done(work, all_but_smallest(parts), outputs, options.reduceOp);
  }

  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input, const ReduceScatterOptions& options) override {
    TORCH_CHECK_TYPE(output.dtype() == input.dtype(),
                     "input tensor must be the same type as the output tensor.");
    BelowDispatch below;
    auto to = host(output).view(-1), from = host(input).view(-1);
    return done(gloo->_reduce_scatter_base(to, from, summing(options)), others_part(input), {output},
                options.reduceOp);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const ReduceScatterOptions& options) override {
    for (size_t i = 0; i < inputs.size(); i++) _reduce_scatter_base(outputs[i], inputs[i], options);
    return c10::make_intrusive<Done>(outputs);
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const GatherOptions& options) override {
    BelowDispatch below;
    auto to = host(outputs);
    auto from = host(inputs);
    return done(gloo->gather(to, from, options), inputs[0].nbytes() * (outputs.empty() ? 1 : size_ - 1),
                inputs);
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const ScatterOptions& options) override {
    BelowDispatch below;
    auto to = host(outputs);
    auto from = host(inputs);
    return done(gloo->scatter(to, from, options), outputs[0].nbytes() * (inputs.empty() ? 1 : size_ - 1),
                outputs);
  }

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& received,
                        std::vector<int64_t>& sent, const AllToAllOptions& options) override {
    BelowDispatch below;
    auto to = host(output), from = host(input);
    int64_t kept = sent.empty() ? input.nbytes() / size_ : from.narrow(0, 0, sent[rank_]).nbytes();
    return done(gloo->alltoall_base(to, from, received, sent, options), input.nbytes() - kept, {output});
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    BelowDispatch below;
    Tensors twins{on_host(tensors[0])};
    return done(gloo->send(twins, peer, tag), tensors[0].nbytes(), tensors);
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    BelowDispatch below;
    Tensors twins{on_host(tensors[0])};
    return done(gloo->recv(twins, peer, tag), 0, tensors);
  }

  WorkPtr barrier(const BarrierOptions&) override {
    host_waits("NCCL barrier");
    BelowDispatch below;
    return done(gloo->barrier(), 0, {});
  }
};

// DDP's logger needs a timer for each type of device.
struct NoTimer final : Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

void bind_nccl(py::module& module) {
  TimerRegistry()->Register(kCUDA,
                            [](Device) -> std::unique_ptr<Timer> { return std::make_unique<NoTimer>(); });
  py::object base = py::module::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<Nccl, c10::intrusive_ptr<Nccl>>(module, "Nccl", base)
      .def(py::init([](c10::intrusive_ptr<Backend> gloo, std::vector<int64_t> identities) {
        return c10::make_intrusive<Nccl>(gloo, identities);
      }))
      .def("_set_default_timeout", &Nccl::setTimeout);
}
}  // namespace simulated
