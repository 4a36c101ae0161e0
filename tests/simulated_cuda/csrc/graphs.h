// Captures and replays CUDA graphs.
#pragma once
#include "generator.h"
#include "memory.h"

namespace simulated {
void note_use(Graph& graph, const Tensor& tensor, bool is_written, const std::string& name) {
  MemoryPtr memory = tensor.is_cuda() ? memory_of(tensor.storage()) : nullptr;
  if (!memory || memory->is_in_pool) return;
  graph.outside.try_emplace(memory, name);
  if (is_written) graph.before.try_emplace(memory, static_cast<char*>(memory->data), memory->bytes);
}

void begin_capture(Graph& graph) {
  TORCH_CHECK(current_streams[current], "CUDA graphs must be captured on a non-default stream.");
  Lock lock(state.mutex);
  graph.offset = state.generators[current].get_offset();
  state.capturing[current_streams[current]] = &graph;
}

void end_capture(Graph& graph) {
  Lock lock(state.mutex);
  std::erase_if(state.capturing, [&](auto& each) { return each.second == &graph; });
  for (auto& [memory, bytes] : std::exchange(graph.before, {}))
    memcpy(memory->data, bytes.data(), bytes.size());
  for (auto& memory : graph.pool)
    if (!memory->was_released) memory->scramble();
  state.generators[current].set_offset(graph.offset);
  state.generators[current].get<Generator>()->is_left_capturing = graph.is_invalid;
  TORCH_CHECK(!graph.is_invalid, "CUDA error: operation failed due to a previous error during capture");
}

void replay(Graph& graph) {
  TORCH_CHECK(!graph.is_invalid, "Called CUDAGraph::replay without a preceding successful capture.");
  for (auto& [memory, user] : graph.outside)
    TORCH_CHECK(!memory->is_freed, "simulated CUDA: a graph replays ", user, " on ", memory->bytes,
                " bytes that were freed after its capture");
  BelowDispatch below;
  state.launches++, state.replays++, state.tick += graph.kernels.size();
  for (auto& kernel : graph.kernels) kernel();
}
}  // namespace simulated
