// Augment on a GPU. A block owns a piece of one output image (see AugmentPieces): it reads the bytes under that piece
// of one or two crops, through the cache, and writes it once. Bound by arithmetic and by its single-byte loads.
#include "augment.cuh"
#include "cuda/launch.cuh"

namespace fastdg {
namespace {

template <class Out>
__global__ void __launch_bounds__(AugmentPieces::kThreads)
    augment_kernel(const __grid_constant__ AugmentArgs args, int64_t first_block) {
  __shared__ AugmentPieces::Shared shared;
  const int64_t block = first_block + blockIdx.x, i = block / AugmentPieces::in_an_image(args);
  const bool augment_index_is_in_range = args.in_range(i);
  assert(augment_index_is_in_range || threadIdx.x > 0);
  if (!augment_index_is_in_range) return;  // All of the block's threads alike, so no barrier is left waiting.
  AugmentPieces::find_terms(args, i, threadIdx.x, shared);
  __syncthreads();
  AugmentPieces::add_terms(threadIdx.x, shared);
  __syncthreads();
  AugmentPieces::write<Out>(args, i, int(block - i * AugmentPieces::in_an_image(args)), threadIdx.x, shared);
}

}  // namespace

void augment_on_gpu(const AugmentArgs& args, int device, void* stream) {
  const OnDevice on(device);
  check("Augment", on.status);
  with_out_type(args, [&](auto out) {
    const int64_t blocks = args.rows * AugmentPieces::in_an_image(args);
    for (int64_t first = 0; first < blocks; first += kMostBlocks) {
      const dim3 grid(unsigned(std::min(kMostBlocks, blocks - first))), block(AugmentPieces::kThreads);
      augment_kernel<decltype(out)><<<grid, block, 0, static_cast<cudaStream_t>(stream)>>>(args, first);
      check("Augment", cudaGetLastError());
    }
  });
}

}  // namespace fastdg
