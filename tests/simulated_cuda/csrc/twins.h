// CPU tensors on the memory of device tensors, for the CPU's kernels to work on.
#pragma once
#include "memory.h"

namespace simulated {
Tensor laid_out_like(const Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  auto tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj()), tensor._set_neg(model.is_neg());
  return tensor;
}

// The CPU twins of one call's device tensors. Tensors that share a storage get twins that do.
struct Twins {
  std::vector<std::pair<Tensor, Tensor>> tensors;
  std::map<c10::StorageImpl*, c10::Storage> host_storages, device_storages;

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    const c10::Storage& storage = tensor.storage();
    TORCH_CHECK(!tensor.numel() || storage.nbytes(),
                "CUDA error: an illegal memory access was encountered (a freed storage)");
    auto [place, is_new] = host_storages.try_emplace(storage.unsafeGetStorageImpl());
    if (is_new) {
      c10::DataPtr data(
          const_cast<void*>(storage.data()), new MemoryPtr(memory_of(storage)),
          [](void* p) { delete static_cast<MemoryPtr*>(p); }, c10::kCPU);
      place->second = c10::Storage({}, storage.nbytes(), std::move(data), c10::GetAllocator(c10::kCPU), true);
      device_storages[place->second.unsafeGetStorageImpl()] = storage;
    }
    return tensors.emplace_back(tensor, laid_out_like(tensor, place->second, c10::DispatchKey::CPU)).second;
  }

  void take_over_resizes() {
    for (auto& [tensor, twin] : tensors) {
      if (twin.storage().data() != tensor.storage().data()) {
        auto data = allocator.allocate(twin.storage().nbytes());
        memcpy(data.get(), twin.storage().data(), twin.storage().nbytes());
        tensor.storage().set_data_ptr_noswap(std::move(data)),
            tensor.storage().set_nbytes(twin.storage().nbytes());
      }
      if (twin.sizes() != tensor.sizes() || twin.strides() != tensor.strides())
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(),
                                                            twin.storage_offset());
    }
  }

  Tensor to_device(const Tensor& result) {
    if (!result.defined()) return result;
    for (auto& [tensor, twin] : tensors)
      if (twin.is_same(result)) return tensor;
    auto [place, is_new] = device_storages.try_emplace(result.storage().unsafeGetStorageImpl());
    if (size_t bytes = result.storage().nbytes(); is_new) {
      place->second = c10::Storage({}, bytes, allocator.allocate(bytes), &allocator, true);
      if (bytes) memcpy(place->second.mutable_data(), result.storage().data(), bytes);
    }
    return laid_out_like(result, place->second, c10::DispatchKey::CUDA);
  }
};

// A CPU tensor on the memory of a device tensor.
Tensor on_host(const Tensor& tensor) { return Twins().to_host(tensor); }
}  // namespace simulated
