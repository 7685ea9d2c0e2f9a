// mix_gather on a GPU. A block owns a piece of one output row (see MixPieces): it reads that piece of one or two source
// rows and writes it once. Bound by memory bandwidth.
#include "cuda/launch.cuh"
#include "mix.cuh"

namespace fastdg {
namespace {

template <class In, class Out>
__global__ void __launch_bounds__(MixPieces<In, Out>::kThreads, 4) mix_kernel(const MixArgs args, int64_t first_block) {
  using Pieces = MixPieces<In, Out>;
  const int64_t block = first_block + blockIdx.x, i = block / Pieces::in_a_row(args);
  const bool mix_gather_index_is_in_range = args.in_range(i);
  assert(mix_gather_index_is_in_range || threadIdx.x > 0);
  if (mix_gather_index_is_in_range) Pieces::work(args, i, block - i * Pieces::in_a_row(args), threadIdx.x);
}

}  // namespace

void mix_on_gpu(const MixArgs& args, int device, void* stream) {
  const OnDevice on(device);
  check("mix_gather", on.status);
  with_types(args, [&](auto in, auto out) {
    using In = decltype(in);
    using Out = decltype(out);
    const int64_t blocks = args.rows * MixPieces<In, Out>::in_a_row(args);
    for (int64_t first = 0; first < blocks; first += kMostBlocks) {
      const dim3 grid(unsigned(std::min(kMostBlocks, blocks - first))), block(MixPieces<In, Out>::kThreads);
      mix_kernel<In, Out><<<grid, block, 0, static_cast<cudaStream_t>(stream)>>>(args, first);
      check("mix_gather", cudaGetLastError());
    }
  });
}

const char* why_not_gpu(int device) {
  const OnDevice on(device);
  cudaFuncAttributes attributes;
  const cudaError_t status = on.status ? on.status : cudaFuncGetAttributes(&attributes, mix_kernel<float, float>);
  cudaGetLastError();  // Or the next launch would be blamed for it.
  return status ? cudaGetErrorString(status) : nullptr;
}

}  // namespace fastdg
