// The state of the simulated cards, and the host's waits for them.
#pragma once
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pybind11/stl.h>
#include <sys/mman.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <chrono>
#include <map>

namespace simulated {
using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::IValue, c10::Stream, c10::kCUDA;
using Stack = std::vector<IValue>;
using Lock = std::lock_guard<std::recursive_mutex>;
constexpr int kMostDevices = 16;

// Inside, operators run on plain memory: no autograd, autocast or Python mode sees them.
struct BelowDispatch {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks};
};

struct Memory {
  void* data;
  size_t bytes;
  bool is_freed = false, is_in_pool = false, was_released = false;

  explicit Memory(size_t n) : data(aligned_alloc(512, (n + 511) / 512 * 512)), bytes(n) { scramble(); }

  ~Memory() { free(data); }

  void scramble() { memset(data, 0xff, bytes); }  // NaN in every float type

  void release_pages() {
    uintptr_t page = getpagesize(), start = reinterpret_cast<uintptr_t>(data);
    uintptr_t first = (start + page - 1) / page * page, end = (start + bytes) / page * page;
    madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
    was_released = true;
  }
};

using MemoryPtr = std::shared_ptr<Memory>;

struct Card {
  int64_t allocated = 0, peak = 0, reserved = 0, peak_reserved = 0, limit = 0;
  bool has_context = false;
};

struct Graph {
  std::vector<std::function<void()>> kernels;
  std::map<MemoryPtr, std::string> outside;  // memory that it uses and does not own, with the first user
  std::map<MemoryPtr, std::string> before;   // contents to restore, since a capture runs nothing
  std::vector<MemoryPtr> pool;
  uint64_t offset = 0;
  bool is_invalid = false;
};

struct Event {
  int64_t tick;
  double time;
  Graph* graph;
};

struct Download {
  int64_t tick;
  Tensor to, values;
};

struct State {
  std::recursive_mutex mutex;
  int count = 0;
  Card cards[kMostDevices];
  std::vector<at::Generator> generators;
  std::map<c10::StreamId, Graph*> capturing;
  std::vector<Download> downloads;
  std::map<const char*, size_t> pinned;
  std::atomic<int64_t> launches = 0, waits = 0, collectives = 0, exchanged_bytes = 0, replays = 0, tick = 0,
                       finished = 0, streams = 0;
  py::object on_wait, choose_attention;
  bool is_forked = false;
};

State& state = *new State;

thread_local DeviceIndex current = 0;
thread_local c10::StreamId current_streams[kMostDevices];

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

DeviceIndex index_of(DeviceIndex index) {
  index = index < 0 ? current : index;
  TORCH_CHECK(index < state.count, "CUDA error: invalid device ordinal");
  return index;
}

Graph* capture_of(c10::StreamId stream) {
  Lock lock(state.mutex);
  auto found = state.capturing.find(stream);
  return found == state.capturing.end() ? nullptr : found->second;
}

Graph* capture() { return capture_of(current_streams[current]); }

// A call that a capture forbids also spoils the capture.
void refuse_in_capture(const std::string& why) {
  Graph* graph = capture();
  if (graph) graph->is_invalid = true;
  TORCH_CHECK(!graph, "CUDA error: operation not permitted when stream is capturing (", why, ")");
}

// A non-blocking copy to pinned memory arrives only when the host has waited for it.
void finish_until(int64_t tick) {
  BelowDispatch below;
  std::vector<Download> due;
  {
    Lock lock(state.mutex);
    state.finished = std::max<int64_t>(state.finished, tick);
    std::erase_if(state.downloads,
                  [&](auto& each) { return each.tick <= tick && (due.push_back(each), true); });
  }
  for (auto& each : due) each.to.copy_(each.values);
}

void report_wait(const std::string& why) {
  state.waits++;
  if (!state.on_wait || !Py_IsInitialized()) return;
  py::gil_scoped_acquire gil;
  state.on_wait(why);
}

void host_waits(const std::string& why) {
  refuse_in_capture(why);
  finish_until(state.tick);
  report_wait(why);
}
}  // namespace simulated
