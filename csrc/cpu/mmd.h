// MMD and its gradient, in one sweep over the tiles of squared distances. fastdg/losses/mmd.py has the algebra.
#pragma once

#include "cpu/tiles.h"

namespace fastdg {
namespace {

class MMD {
  static constexpr float kClose = 1e-3f;  // Of the squared norms. A nearer pair's distance is lost in its product.

  const MMDArgs& args;
  const int64_t count = args.x.count, width = args.x.width, padded_width = round_up(width, kLanes);
  Scratch scratch;
  Tiles tiles{count, 0, width, args.grad != nullptr, Tiles::kOneSweep, args.threads, scratch};
  // Padding has the share 0, and so no part in any sum.
  int32_t* const domain = scratch.filled(tiles.padded_rows, -1);
  float *const share = scratch.filled(tiles.padded_rows, 0.f), *const norm = scratch.filled(tiles.padded_rows, 0.f);
  float* const pull = scratch.filled(tiles.padded_rows, 0.f);  // Each row's sum of the gradient's weights.
  double* const total = scratch.filled(tiles.padded_rows, 0.0);
  float one_domain = 0;  // 1 / K

 public:
  explicit MMD(const MMDArgs& args) : args(args) {}

  void run() {
    std::vector<int64_t> sizes(args.domains);
    for (int64_t i = 0; i < count; ++i) ++sizes[domain[i] = args.ids[i]];
    for (int64_t i = 0; i < count; ++i) share[i] = 1.0 / sizes[domain[i]];
    const int64_t present = args.domains - std::count(sizes.begin(), sizes.end(), 0);
    one_domain = 1.0 / std::max<int64_t>(present, 1);
    load_centred();
    if (const bool finite = std::isfinite(std::accumulate(norm, norm + count, 0.0)); !finite || present < 2) {
      *args.loss = finite ? 0 : NAN;
      if (args.grad) std::fill_n(args.grad, count * width, *args.loss);
      return;
    }
    tiles.sweep([](const Tile&) { return true; },
                [&](const Tile& t, float* products) {
                  for (int64_t i = 0; i < t.rows.count; ++i) add_row(t, t.rows.start + i, products + i * tiles.size);
                  if (args.grad) tiles.propagate(t, products);
                });
    const double factor = 2.0 / (present - 1);
    *args.loss = std::max(factor * std::accumulate(total, total + count, 0.0), 0.0);
    if (args.grad) write_gradient(4 * factor);
  }

 private:
  // Any point near the mean keeps the products small, so a few rows are enough.
  void load_centred() {
    float* const centre = scratch.filled(padded_width, 0.f);
    const int64_t step = ceil_div(std::max<int64_t>(count, 1), 16);
    const float part = 1.f / std::max<int64_t>(ceil_div(count, step), 1);
    for (int64_t i = 0; i < count; i += step)
      visit_row(args.x, i, [=](int64_t k, auto value) { centre[k] += part * value; });
    tiles.load_rows([&](int64_t i, float* z) {
      visit_row(args.x, i, [=](int64_t k, auto value) { z[k] = value - centre[k]; });
      norm[i] = dot(z, z, padded_width);
    });
  }

  float exact_distance(int64_t i, int64_t j) const {
    const float *a = tiles.z + i * tiles.stride, *b = tiles.z + j * tiles.stride;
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
          if (const int64_t other = j0 + j + lane; close[lane]) row[j + lane] = other == i ? INFINITY : exact_distance(i, other);
      least = min(least, load(row + j));
    }
    return -max_of(-least);
  }

  // Adds a row of the tile to the loss, and leaves the gradient's weights in its place.
  void add_row(const Tile& t, int64_t i, float* row) {
    const int64_t j0 = t.columns.start, columns = t.columns.count;
    const float least = to_distances(t, i, row), own_share = share[i], same = 1 - one_domain, other = -one_domain;
    const int32_t own_domain = domain[i];
    int alive = 0;  // The gammas ascend, and most of the larger ones' terms underflow.
    while (alive < args.gamma_count && args.gammas[alive] * least < 87) ++alive;
    Floats values = {}, pulls = {};
    for (int64_t j = 0; j < columns; j += kLanes) {
      const Floats distance = load(row + j);
      Floats kernel = {}, slope = {};
      for (int g = 0; g < alive; ++g) {
        const Floats term = exp2(distance * (-args.gammas[g] / kLn2));
        kernel += term, slope += args.gammas[g] * term;
      }
      const Floats weight = (load(domain + j0 + j) == own_domain ? splat(same) : splat(other)) * load(share + j0 + j);
      values += weight * kernel;
      slope = distance > 0 ? slope * weight * own_share : Floats{};  // A copy pulls nothing, and would only round.
      store(row + j, slope), pulls += slope;
      if (t.mirrored) add_to(pull + j0 + j, slope);
    }
    pull[i] += sum_of(pulls);
    total[i] += own_share * (t.mirrored ? 2.0 * sum_of(values) : sum_of(values) + double(same) * own_share * args.gamma_count);
  }

  void write_gradient(float factor) {
#pragma omp parallel for num_threads(tiles.threads)
    for (int64_t i = 0; i < count; ++i) {
      const float *z = tiles.z + i * tiles.stride, *dz = tiles.dz + i * tiles.stride, own = pull[i];
      float* out = args.grad + i * width;
      for (int64_t k = 0; k < width; ++k) out[k] = factor * (dz[k] - own * z[k]);
    }
  }
};

void mmd(const MMDArgs& args) { MMD(args).run(); }

}  // namespace
}  // namespace fastdg
