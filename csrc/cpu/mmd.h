// MMD and its gradient, in one sweep over the tiles of squared distances. fastdg/losses/mmd.py has the algebra.
#pragma once

#include "cpu/tiles.h"

namespace fastdg {
namespace {

class MMD {
  static constexpr float kClose = 1e-3f;  // Of the squared norms. A nearer pair's distance is lost in its product.

  const MMDArgs& args;
  const std::vector<int64_t> source = unmasked_rows();  // Only these are loaded.
  const int64_t count = source.size(), width = args.x.width, padded_width = round_up(width, kLanes);
  Scratch scratch;
  Tiles tiles{count, 0, width, args.grad != nullptr, Tiles::kOneSweep, args.threads, scratch};
  // Padding and a domain that is too small have the share 0, and so no part in any sum.
  int32_t* const domain = scratch.filled(tiles.padded_rows, -1);
  float *const share = scratch.filled(tiles.padded_rows, 0.f), *const norm = scratch.filled(tiles.padded_rows, 0.f);
  float* const pull = scratch.filled(tiles.padded_rows, 0.f);  // Each row's sum of the gradient's weights.
  double* const total = scratch.filled(tiles.padded_rows, 0.0);
  float* const gammas = scratch.take<float>(args.gamma_count);
  float one_domain = 0;  // 1 / K

 public:
  explicit MMD(const MMDArgs& args) : args(args) {}

  void run() {
    std::vector<int64_t> sizes(args.domains);
    for (int64_t i = 0; i < count; ++i) ++sizes[domain[i] = args.ids[source[i]]];
    const auto takes_part = [&](int64_t size) { return size >= (args.unbiased ? 2 : 1); };
    for (int64_t i = 0; i < count; ++i) share[i] = takes_part(sizes[domain[i]]) ? 1.0 / sizes[domain[i]] : 0;
    const int64_t present = std::count_if(sizes.begin(), sizes.end(), takes_part);
    one_domain = 1.0 / std::max<int64_t>(present, 1);
    if (args.grad && args.mask)
      for (int64_t i = 0; i < args.x.count; ++i)
        if (!args.mask[i]) std::fill_n(args.grad + i * width, width, 0.f);
    load_centred();
    if (const bool finite = std::isfinite(std::accumulate(norm, norm + count, 0.0)); !finite || present < 2) {
      *args.loss = finite ? 0 : NAN;
      if (args.grad)
        for (const int64_t i : source) std::fill_n(args.grad + i * width, width, *args.loss);
      return;
    }
    std::copy_n(args.gammas, args.gamma_count, gammas);
    if (const double spread = args.relative ? mean_distance() : 0; spread > 0)
      for (int g = 0; g < args.gamma_count; ++g) gammas[g] = std::clamp(gammas[g] / spread, 1e-37, 1e37);
    tiles.sweep([](const Tile&) { return true; },
                [&](const Tile& t, float* products) {
                  for (int64_t i = 0; i < t.rows.count; ++i) add_row(t, t.rows.start + i, products + i * tiles.size);
                  if (args.grad) tiles.propagate(t, products);
                });
    const double factor = 2.0 / (present - 1), loss = factor * std::accumulate(total, total + count, 0.0);
    *args.loss = args.unbiased ? loss : std::max(loss, 0.0);
    if (args.grad) write_gradient(4 * factor);
  }

 private:
  std::vector<int64_t> unmasked_rows() const {
    std::vector<int64_t> rows;
    rows.reserve(args.x.count);
    for (int64_t i = 0; i < args.x.count; ++i)
      if (!args.mask || args.mask[i]) rows.push_back(i);
    return rows;
  }

  // Any point near the mean keeps the products small, so a few rows are enough.
  void load_centred() {
    float* const centre = scratch.filled(padded_width, 0.f);
    const int64_t step = ceil_div(std::max<int64_t>(count, 1), 16);
    const float part = 1.f / std::max<int64_t>(ceil_div(count, step), 1);
    for (int64_t i = 0; i < count; i += step)
      visit_row(args.x, source[i], [=](int64_t k, auto value) { centre[k] += part * value; });
    tiles.load_rows([&](int64_t i, float* z) {
      visit_row(args.x, source[i], [=](int64_t k, auto value) { z[k] = value - centre[k]; });
      norm[i] = dot(z, z, padded_width);
    });
  }

  const float* centred(int64_t i) const { return tiles.z + i * tiles.stride; }

  // Over all pairs. The mean is taken from the first row, so that equal rows give exactly 0.
  double mean_distance() {
    float* const mean = scratch.filled(padded_width, 0.f);
    const float* const first = centred(0);
    for (int64_t i = 1; i < count; ++i)
      for (int64_t k = 0; k < padded_width; k += kLanes) add_to(mean + k, load(centred(i) + k) - load(first + k));
    for (int64_t k = 0; k < width; ++k) mean[k] = first[k] + mean[k] / count;
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += exact_distance(centred(i), mean);
    return 2 * sum / count;
  }

  float exact_distance(const float* a, const float* b) const {
    Floats sum = {};
    for (int64_t k = 0; k < padded_width; k += kLanes) sum += (load(a + k) - load(b + k)) * (load(a + k) - load(b + k));
    return sum_of(sum);
  }

  // Turns a row of products into distances, and returns the least. A sample's own is left out, as infinitely far.
  float to_distances(const Tile& t, int64_t i, float* row) const {
    const int64_t j0 = t.columns.start;
    const float own = norm[i];
    Floats least = splat(INFINITY);
    for (int64_t j = 0; j < t.columns.count; j += kLanes) {
      const Floats norms = own + load(norm + j0 + j);
      const Floats distance = load(share + j0 + j) > 0 ? norms - 2 * load(row + j) : splat(INFINITY);
      store(row + j, distance);
      if (const Ints close = distance <= kClose * norms; any(close))
        for (int lane = 0; lane < kLanes; ++lane)
          if (const int64_t other = j0 + j + lane; close[lane])
            row[j + lane] = other == i ? INFINITY : exact_distance(centred(i), centred(other));
      least = min(least, load(row + j));
    }
    return -max_of(-least);
  }

  // Adds a row of the tile to the loss, and leaves the gradient's weights in its place.
  void add_row(const Tile& t, int64_t i, float* row) {
    const int64_t j0 = t.columns.start, columns = t.columns.count;
    const float least = to_distances(t, i, row), own_share = share[i], other = -one_domain;
    const float same = args.unbiased ? (1 - one_domain) / (1 - own_share) : 1 - one_domain;
    const int32_t own_domain = domain[i];
    int alive = 0;  // The gammas ascend, and most of the larger ones' terms underflow.
    while (alive < args.gamma_count && gammas[alive] * least < 87) ++alive;
    Floats values = {}, pulls = {};
    for (int64_t j = 0; j < columns; j += kLanes) {
      const Floats distance = load(row + j);
      Floats kernel = {}, slope = {};
      for (int g = 0; g < alive; ++g) {
        const Floats term = exp2(distance * (-gammas[g] / kLn2));
        kernel += term, slope += gammas[g] * term;
      }
      const Floats weight = (load(domain + j0 + j) == own_domain ? splat(same) : splat(other)) * load(share + j0 + j);
      values += weight * kernel;
      slope = distance > 0 ? slope * weight * own_share : Floats{};  // A copy pulls nothing, and would only round.
      store(row + j, slope), pulls += slope;
      if (t.mirrored) add_to(pull + j0 + j, slope);
    }
    pull[i] += sum_of(pulls);
    const double with_itself = args.unbiased ? 0 : double(same) * own_share * args.gamma_count;
    total[i] += own_share * (t.mirrored ? 2.0 * sum_of(values) : sum_of(values) + with_itself);
  }

  void write_gradient(float factor) {
#pragma omp parallel for num_threads(tiles.threads)
    for (int64_t i = 0; i < count; ++i) {
      const float *z = centred(i), *dz = tiles.dz + i * tiles.stride, own = pull[i];
      float* out = args.grad + source[i] * width;
      for (int64_t k = 0; k < width; ++k) out[k] = factor * (dz[k] - own * z[k]);
    }
  }
};

void mmd(const MMDArgs& args) { MMD(args).run(); }

}  // namespace
}  // namespace fastdg
