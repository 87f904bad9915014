// Ties the arch layer to torch's devices and streams.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "arch/arch.h"
#include "arch/scratch.h"

namespace longtail::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// For ops that take no tensor, and so have no device to dispatch on.
#define LONGTAIL_REGISTER_QUERIES(library) \
  STABLE_TORCH_LIBRARY_IMPL(longtail, CompositeExplicitAutograd, library)

#ifdef LONGTAIL_ARCH_HOST

#define LONGTAIL_REGISTER_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(longtail, CPU, library)

struct DeviceScope {
  explicit DeviceScope(const Tensor&) {}
  const arch::Stream stream{};
};

#else

#define LONGTAIL_REGISTER_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(longtail, CUDA, library)

// Makes a tensor's device current, and gives torch's current stream there.
struct DeviceScope {
  explicit DeviceScope(const Tensor& tensor)
      : guard(tensor.get_device_index()),
        stream(tensor.get_device_index(), current_stream(tensor.get_device_index())) {}

  static void* current_stream(int device) {
    void* handle = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &handle));
    return handle;
  }

  const torch::stable::accelerator::DeviceGuard guard;
  const arch::Stream stream;
};

#endif

// Calls a launcher on `peer`'s device, with scratch memory from torch.
template <class Launcher>
void launch_beside(const Tensor& peer, Launcher launch) {
  const DeviceScope device(peer);
  OptionalTensor scratch;
  const ScratchAllocator allocate = [&](int64_t bytes) {
    scratch = torch::stable::new_empty(peer, {bytes}, ScalarType::Byte);
    device.stream.keep_alive(*scratch);
    return scratch->data_ptr();
  };
  launch(allocate, device.stream);
}

}  // namespace longtail::ops
