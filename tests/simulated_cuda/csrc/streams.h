// Devices, streams and events, and the hooks through which torch asks about CUDA.
#pragma once
#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>

#include "generator.h"
#include "memory.h"

namespace simulated {
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }

  Device getDevice() const override { return {kCUDA, current}; }

  void setDevice(Device device) const override { current = index_of(device.index()); }

  void uncheckedSetDevice(Device device) const noexcept override {
    current = std::max<DeviceIndex>(device.index(), 0);
  }

  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    return setDevice(device), old;
  }

  DeviceIndex deviceCount() const noexcept override { return state.count; }

  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, {kCUDA, index_of(device.index())}, id);
  }

  Stream getStream(Device device) const override {
    return stream(device, current_streams[index_of(device.index())]);
  }

  Stream getDefaultStream(Device device) const override { return stream(device, 0); }

  Stream getNewStream(Device device, int) const override { return stream(device, ++state.streams); }

  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }

  bool isStreamCapturing(const Stream& stream) const override { return capture_of(stream.id()); }

  bool queryStream(const Stream&) const override { return finish_until(state.tick), true; }

  void synchronizeStream(const Stream&) const override { host_waits("Stream.synchronize"); }

  void synchronizeDevice(DeviceIndex) const override { host_waits("cuda.synchronize"); }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  void record(void** event, const Stream& stream, DeviceIndex index, c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(),
                "Event device index does not match recording stream's");
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {++state.tick, now(), capture_of(stream.id())};
  }

  void block(void* event, const Stream& stream) const override {
    if (!event) return;
    Graph *recorded = static_cast<Event*>(event)->graph, *waiting = capture_of(stream.id());
    TORCH_CHECK(recorded || !waiting, "CUDA error: dependency created on uncaptured work in another stream");
    Lock lock(state.mutex);
    if (!recorded || waiting || state.capturing.empty()) return;
    TORCH_CHECK(stream.id(),
                "CUDA error: operation would make the legacy stream depend on a capturing blocking stream");
    state.capturing[stream.id()] = recorded;
  }

  // The device lags behind the host, so that code which polls sees both answers.
  bool queryEvent(void* given) const override {
    refuse_in_capture("Event.query");
    auto* event = static_cast<Event*>(given);
    if (event && (state.tick - event->tick > 200 || now() - event->time > 0.2)) finish_until(event->tick);
    return !event || event->tick <= state.finished;
  }

  void synchronizeEvent(void* event) const override {
    if (queryEvent(event)) return;
    finish_until(static_cast<Event*>(event)->tick);
    report_wait("Event.synchronize");
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end),
                "Both events must be completed before calculating elapsed time.");
    return (static_cast<Event*>(end)->time - static_cast<Event*>(start)->time) * 1000;
  }
};

Guard& guard = *new Guard;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}

  bool isBuilt() const override { return true; }

  bool isAvailable() const override { return state.count; }

  bool hasCUDA() const override { return state.count; }

  int getNumGPUs() const override { return state.count; }

  DeviceIndex deviceCount() const override { return state.count; }

  DeviceIndex current_device() const override { return current; }

  DeviceIndex getCurrentDevice() const override { return current; }

  void setCurrentDevice(DeviceIndex index) const override { current = index_of(index); }

  bool hasPrimaryContext(DeviceIndex index) const override { return state.cards[index].has_context; }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }

  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  at::Allocator* getCUDADeviceAllocator() const override { return &allocator; }

  Device getDeviceFromPtr(void*) const override { return {kCUDA, current}; }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return state.generators[index_of(index)];
  }

  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
};
}  // namespace simulated
