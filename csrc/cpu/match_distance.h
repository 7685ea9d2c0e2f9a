// match_distance and its gradient, a row of matches at a time while it is in cache. Bound by memory bandwidth.
#pragma once

#include "cpu/simd.h"

namespace fastdg {
namespace {

class RowDistances {
  const DistanceArgs& args;
  const int64_t width = args.x.width, stride = round_up(width, kLanes);
  float *z, *dz, *mean;  // The row's present entries, the gradients of its summed distances, and a spare vector.
  double* inverse_norm;
  int64_t* entry;

 public:
  RowDistances(const DistanceArgs& args, Scratch& scratch)
      : args(args),
        z(scratch.take<float>(args.entries * stride)),
        dz(scratch.take<float>(args.entries * stride)),
        mean(scratch.take<float>(stride)),
        inverse_norm(scratch.take<double>(args.entries)),
        entry(scratch.take<int64_t>(args.entries)) {}

  // Returns the row's summed distances, and writes their gradient times `factor`.
  double run(int64_t row, double factor) {
    int64_t count = 0;
    for (int64_t e = row * args.entries; e < (row + 1) * args.entries; ++e)
      if (!args.mask || args.mask[e]) {
        store(z + (count + 1) * stride - kLanes, Floats{});
        visit_row(args.x, e, [to = z + count * stride](int64_t k, auto value) { to[k] = value; });
        entry[count++] = e;
      } else if (args.grad) {
        std::fill_n(args.grad + e * width, width, 0.f);
      }
    if (!count) return 0;
    const bool cosine = args.metric == DistanceArgs::kCosine;
    const double total = cosine ? cosines(count) : args.metric == DistanceArgs::kL1 ? absolute(count) : squares(count);
    for (int64_t i = 0; args.grad && i < count; ++i) {
      const float *unit = z + i * stride, *slope = dz + i * stride;
      const float along = cosine ? dot(unit, slope, stride) : 0, scale = cosine ? factor * inverse_norm[i] / 2 : factor;
      float* const out = args.grad + entry[i] * width;
      for (int64_t k = 0; k < width; ++k) out[k] = (slope[k] - along * unit[k]) * scale;
    }
    return total;
  }

 private:
  // The count times the squared distances to the mean. Taking the first entry off first keeps an offset harmless.
  double squares(int64_t count) {
    std::fill_n(mean, stride, 0.f);
    for (int64_t i = 1; i < count; ++i)
      for (int64_t k = 0; k < stride; k += kLanes) add_to(mean + k, load(z + i * stride + k) - load(z + k));
    double total = 0;
    for (int64_t i = 0; i < count; ++i) {
      Floats sum = {};
      for (int64_t k = 0; k < stride; k += kLanes) {
        const Floats gap = (load(z + i * stride + k) - load(z + k)) - load(mean + k) * (1.f / count);
        sum += gap * gap;
        store(dz + i * stride + k, gap * (2.f * count));
      }
      total += sum_of(sum);
    }
    return total * count;
  }

  // 1 - cos is half the squared distance between unit vectors, and a half more for each that is zero.
  double cosines(int64_t count) {
    int64_t zeros = 0;
    for (int64_t i = 0; i < count; ++i) zeros += (inverse_norm[i] = normalise(z + i * stride, stride)) == 0;
    return (squares(count) + zeros * (count - 1)) / 2;
  }

  double absolute(int64_t count) {
    for (int64_t k = 0; k < count * stride; ++k) dz[k] = 0 * z[k];
    double total = dot(dz, dz, count * stride);  // NaN reaches the loss even from an entry that is in no pair.
    for (int64_t i = 1; i < count; ++i)
      for (int64_t j = 0; j < i; ++j) {
        Floats sum = {};
        for (int64_t k = 0; k < stride; k += kLanes) {
          const Floats gap = load(z + i * stride + k) - load(z + j * stride + k),
                       sign = to_floats((gap < 0) - (gap > 0));
          sum += gap * sign;
          add_to(dz + i * stride + k, sign), add_to(dz + j * stride + k, -sign);
        }
        total += sum_of(sum);
      }
    return total;
  }
};

void distance(const DistanceArgs& args) {
  const int64_t rows = args.entries ? args.x.count / args.entries : 0;
  int64_t pairs = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const bool* const mask = args.mask ? args.mask + row * args.entries : nullptr;
    const int64_t count = mask ? std::count(mask, mask + args.entries, true) : args.entries;
    pairs += count * (count - 1) / 2;
  }
  const double factor = 1.0 / std::max<int64_t>(pairs, 1);
  const int threads = threads_for(double(args.x.count) * args.x.width, 2e4, args.threads);
  Scratch scratch;
  double* const totals = scratch.take<double>(rows);
  std::vector<RowDistances> workers;
  for (int i = 0; i < threads; ++i) workers.emplace_back(args, scratch);
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < rows; ++row) totals[row] = workers[thread_id()].run(row, factor);
  *args.loss = std::accumulate(totals, totals + rows, 0.0) * factor;
}

}  // namespace
}  // namespace fastdg
