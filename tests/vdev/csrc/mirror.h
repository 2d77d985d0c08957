// Lends device tensors to a CPU kernel, and adopts what the kernel makes. No bytes are copied.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>

#include "memory.h"

namespace vdev {

// Autograd and autocast have seen the op on the device, and must not see it again on the CPU.
struct CpuKernelScope {
  at::AutoDispatchBelowADInplaceOrView autograd;
  c10::impl::ExcludeDispatchKeyGuard autocast{c10::autocast_dispatch_keyset};
};

// One op's pairs of tensors over the same bytes. Aliases on one side are aliases on the other.
class Mirror {
 public:
  struct Pair {
    Tensor device, cpu;
    bool written;
  };

  c10::ArrayRef<Pair> tensors() const { return tensors_; }

  Tensor to_cpu(const Tensor& tensor, bool written) {
    if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
    for (auto& pair : tensors_) {
      if (pair.device.is_same(tensor)) {
        pair.written |= written;
        return pair.cpu;
      }
    }
    check_storage(tensor);
    tensors_.push_back({tensor, with_layout_of(tensor, to_cpu(tensor.storage()), DispatchKey::CPU), written});
    return tensors_.back().cpu;
  }

  Tensor to_device(Tensor tensor, int device) {
    if (!tensor.defined()) return tensor;
    for (auto& pair : tensors_) {
      if (pair.cpu.is_same(tensor)) return pair.device;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
        "vdev has dense tensors only");
    if (tensor._is_zerotensor()) tensor = tensor.new_zeros(tensor.sizes());
    c10::Storage storage = to_device(tensor.storage(), device);
    tensors_.push_back({with_layout_of(tensor, storage, DispatchKey::PrivateUse1), tensor, /*written=*/true});
    return tensors_.back().device;
  }

  // An out= kernel may have grown or reshaped its argument.
  void write_back(int device) {
    for (auto& [ours, cpu] : storages_) {
      if (ours.data() == cpu.data()) continue;
      ours.set_data_ptr_noswap(adopt(cpu, device));
      ours.set_nbytes(cpu.nbytes());
    }
    for (auto& [ours, cpu, written] : tensors_) {
      if (!written) continue;
      c10::TensorImpl* impl = ours.unsafeGetTensorImpl();
      c10::Storage storage = to_device(cpu.storage(), device);
      if (!storage.is_alias_of(ours.storage())) impl->set_storage_keep_dtype(storage);
      if (ours.sizes() != cpu.sizes() || ours.strides() != cpu.strides() ||
          ours.storage_offset() != cpu.storage_offset()) {
        impl->set_sizes_and_strides(cpu.sizes(), cpu.strides(), cpu.storage_offset());
      }
    }
  }

 private:
  // A GPU would make an illegal access, and the CPU's kernel would crash the process.
  static void check_storage(const Tensor& tensor) {
    size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                     tensor.storage_offset());
    TORCH_CHECK(needed <= tensor.storage().nbytes(), "vdev error: a tensor of shape ", tensor.sizes(),
                " needs ", needed, " bytes, but its storage was resized to ", tensor.storage().nbytes());
  }

  static Tensor with_layout_of(const Tensor& like, c10::Storage storage, DispatchKey key) {
    auto made =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    if (like.is_conj()) made._set_conj(true);
    if (like.is_neg()) made._set_neg(true);
    return made;
  }

  c10::Storage to_cpu(const c10::Storage& storage) {
    for (auto& [ours, cpu] : storages_) {
      if (ours.is_alias_of(storage)) return cpu;
    }
    c10::DataPtr borrowed(const_cast<void*>(storage.data()), Device(c10::kCPU));
    c10::Storage cpu(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed),
                     c10::GetCPUAllocator(), /*resizable=*/true);
    return storages_.emplace_back(storage, cpu).second;
  }

  c10::Storage to_device(const c10::Storage& storage, int device) {
    for (auto& [ours, cpu] : storages_) {
      if (cpu.is_alias_of(storage)) return ours;
    }
    c10::Storage ours(c10::Storage::use_byte_size_t(), storage.nbytes(), adopt(storage, device),
                      device_memory,
                      /*resizable=*/true);
    return storages_.emplace_back(ours, storage).first;
  }

  c10::SmallVector<Pair, 6> tensors_;
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 6> storages_;  // device, CPU
};

}  // namespace vdev
