// Allocators of device memory and pinned memory, both of which are the host's.
#pragma once
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "state.h"

namespace simulated {
constexpr size_t kLargeBytes = 1 << 17;

struct Block {
  MemoryPtr memory;
  DeviceIndex device;
  int64_t counted;
};

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  Lock lock(state.mutex);
  block->memory->is_freed = true;
  // A real graph reuses what its capture frees. Here each tensor has its own address, so it gives pages back.
  if (Graph* graph = capture(); graph && block->memory->is_in_pool && block->memory->bytes >= kLargeBytes) {
    block->memory->release_pages();
    graph->kernels.push_back([memory = block->memory] { memory->release_pages(); });
  }
  state.cards[block->device].allocated -= block->counted;
}

int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

// Adds to a card's memory in use, and returns the bytes as the caching allocator rounds them.
int64_t count_allocation(DeviceIndex index, int64_t bytes) {
  Lock lock(state.mutex);
  Card& card = state.cards[index];
  int64_t counted = round_up(bytes, 512);
  TORCH_CHECK_WITH(OutOfMemoryError, card.allocated + counted <= card.limit,
                   "CUDA out of memory. Tried to allocate ", counted / 1048576., " MiB. GPU ", int(index),
                   " has a total capacity of ", card.limit / 1048576., " MiB.");
  card.has_context = true;
  card.peak = std::max(card.peak, card.allocated += counted);
  card.reserved = std::max(card.reserved, round_up(card.allocated, 2 << 20));
  card.peak_reserved = std::max(card.peak_reserved, card.reserved);
  return counted;
}

// Memory that a kernel needs only while it runs raises the peak, and may not fit.
void count_workspace(int64_t bytes) {
  Lock lock(state.mutex);
  int64_t counted = count_allocation(current, bytes);
  state.cards[current].allocated -= counted;
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(!state.is_forked, "CUDA error: initialization error (CUDA was used in a forked process)");
    Device device(kCUDA, index_of(-1));
    if (!bytes) return {nullptr, device};
    Lock lock(state.mutex);
    int64_t counted = count_allocation(device.index(), bytes);
    auto memory = std::make_shared<Memory>(bytes);
    if (Graph* graph = capture()) memory->is_in_pool = true, graph->pool.push_back(memory);
    return {memory->data, new Block{memory, device.index(), counted}, free_block, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t = {0, 0}) override {
    for (Card& card : state.cards) card.reserved = round_up(card.allocated, 2 << 20);
  }

  void recordStream(const c10::DataPtr&, Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    Card& card = state.cards[index_of(index)];
    stats.allocated_bytes[0].current = card.allocated, stats.allocated_bytes[0].peak = card.peak;
    stats.reserved_bytes[0].current = card.reserved, stats.reserved_bytes[0].peak = card.peak_reserved;
    stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex) override {}

  void resetPeakStats(DeviceIndex index) override {
    Card& card = state.cards[index_of(index)];
    card.peak = card.allocated, card.peak_reserved = card.reserved;
  }
};

DeviceAllocator& allocator = *new DeviceAllocator;

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(!state.is_forked, "CUDA error: initialization error (memory was pinned in a forked process)");
    char* data = static_cast<char*>(aligned_alloc(512, round_up(bytes + 1, 512)));
    Lock lock(state.mutex);
    state.pinned[data] = bytes + 1;
    return {data, data,
            [](void* p) {
              Lock lock(state.mutex);
              state.pinned.erase(static_cast<char*>(p));
              free(p);
            },
            c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }

  bool record_event(void*, void*, Stream) override { return true; }

  void empty_cache() override {}

  at::HostStats get_stats() override { return {}; }

  void reset_accumulated_stats() override {}

  void reset_peak_stats() override {}
};

PinnedAllocator& pinned_allocator = *new PinnedAllocator;

bool is_pinned(const void* pointer) {
  Lock lock(state.mutex);
  auto after = state.pinned.upper_bound(static_cast<const char*>(pointer));
  return after != state.pinned.begin() && (--after, pointer < after->first + after->second);
}

MemoryPtr memory_of(const c10::Storage& storage) {
  auto* block = storage.data_ptr().cast_context<Block>(free_block);
  return block ? block->memory : nullptr;
}
}  // namespace simulated
