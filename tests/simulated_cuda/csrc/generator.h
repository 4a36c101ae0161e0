// A random generator whose state, like Philox's, is a seed and an offset.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "state.h"

namespace simulated {
struct Generator final : c10::GeneratorImpl {
  uint64_t words[2] = {c10::default_rng_seed_val, 0};
  bool is_left_capturing = false;  // by a capture that failed

  explicit Generator(DeviceIndex index)
      : GeneratorImpl(Device(kCUDA, index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override {
    TORCH_CHECK(!capture(), "Cannot call CUDAGeneratorImpl::set_current_seed during CUDA graph capture.");
    words[0] = seed, words[1] = 0;
  }

  void set_offset(uint64_t offset) override { words[1] = offset; }

  uint64_t get_offset() const override { return words[1]; }

  uint64_t current_seed() const override { return words[0]; }

  uint64_t seed() override {
    return set_current_seed(c10::detail::getNonDeterministicRandom(true)), words[0];
  }

  void set_state(const c10::TensorImpl& given) override {
    at::detail::check_rng_state(given);
    TORCH_CHECK(given.numel() == 16, "RNG state is wrong size");
    memcpy(words, given.data(), 16);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({16}, at::kByte);
    memcpy(bytes.data_ptr(), words, 16);
    return bytes.getIntrusivePtr();
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    return memcpy(copy->words, words, 16), copy;
  }
};

int64_t next_seed(at::Generator generator) {
  TORCH_CHECK(capture() || !generator.get<Generator>()->is_left_capturing,
              "Offset increment outside graph capture encountered unexpectedly.");
  uint64_t mixed =
      generator.current_seed() * 0x9e3779b97f4a7c15 + generator.get_offset() * 0xbf58476d1ce4e5b9;
  generator.set_offset(generator.get_offset() + 4);
  mixed = (mixed ^ mixed >> 31) * 0x94d049bb133111eb;
  return (mixed ^ mixed >> 29) >> 1;
}
}  // namespace simulated
