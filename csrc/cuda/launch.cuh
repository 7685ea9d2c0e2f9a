// What the kernels' launchers share.
#pragma once

#undef NDEBUG  // The kernels' index checks are wanted in every build.
#include <assert.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace fastdg {

constexpr int64_t kMostBlocks = (int64_t(1) << 31) - 1;  // In one grid.

// Makes a device the thread's current one while it lives.
class OnDevice {
  int before = 0;
  bool changed = false;

 public:
  cudaError_t status;

  explicit OnDevice(int device) : status(cudaGetDevice(&before)) {
    if (status == cudaSuccess && before != device) changed = (status = cudaSetDevice(device)) == cudaSuccess;
  }
  ~OnDevice() {
    if (changed) cudaSetDevice(before);
  }
};

inline void check(const char* op, cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(op) + ": " + cudaGetErrorString(status));
}

}  // namespace fastdg
