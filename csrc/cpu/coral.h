// CORAL and its gradient, in the two forms that fastdg/losses/coral.py describes.
#pragma once

#include "cpu/tiles.h"

namespace fastdg {
namespace {

class Coral {
  static constexpr int64_t kChunk = kDepth;  // The covariance form centres this many rows at a time, and keeps none.

  const CoralArgs& args;
  const int64_t n = args.x.count, width = args.x.width, stride = padded_stride(width), domains = args.domains;
  const int threads = threads_for(double(n) * width * std::min(n, width), 2e5, args.threads);
  Scratch scratch;
  int64_t* const order = scratch.take<int64_t>(n);  // The rows by domain.
  int64_t* const starts = scratch.filled<int64_t>(domains + 1, 0);
  // The domains that have a row on any rank. Arrays of `slots` skip the others, which may be most of them.
  std::vector<int64_t> slots;
  int32_t* const slot = scratch.take<int32_t>(domains);
  double* means;                 // [slots, width]
  float *high, *low, *pulls;     // [slots, stride]: the means in two parts; the gradient of their term in any row.
  double usable = 0, share = 0;  // `share` turns a spread into a mean over pairs.

 public:
  explicit Coral(const CoralArgs& args) : args(args) {}

  void run() {
    arrange();
    find_means();
    const double mean_spread = spread_of_means(), spread = args.gram ? gram_form() : covariance_form();
    *args.loss = share * (args.weight * (spread < 0 ? 0 : spread) + args.mean_weight * mean_spread);
  }

 private:
  int64_t count(int64_t k) const { return args.counts ? args.counts[k] : starts[k + 1] - starts[k]; }
  double row_scale(int64_t k) const { return count(k) >= 2 ? 1 / std::sqrt(double(count(k) - 1)) : 0; }

  void arrange() {
    for (int64_t i = 0; i < n; ++i) ++starts[args.ids[i] + 1];
    std::partial_sum(starts, starts + domains + 1, starts);
    std::vector<int64_t> next(starts, starts + domains);
    for (int64_t i = 0; i < n; ++i) order[next[args.ids[i]]++] = i;
    for (int64_t k = 0; k < domains; ++k) {
      slot[k] = slots.size();
      if (count(k)) slots.push_back(k);
      usable += count(k) >= 2;
    }
    share = usable >= 2 ? 2 / (usable - 1) : 0;
    usable = std::max(usable, 1.0);
  }

  // Cuts the sorted rows into equal pieces, and calls `visit(k, begin, end)` on each domain's part of one of them.
  // No two parts have the same `slot[k] + piece`.
  template <class Visit>
  void parts_of(int64_t piece, int64_t pieces, Visit visit) const {
    for (int64_t begin = n * piece / pieces, last = n * (piece + 1) / pieces, end; begin < last; begin = end) {
      const int64_t k = args.ids[order[begin]];
      visit(k, begin, end = std::min(starts[k + 1], last));
    }
  }

  void find_means() {
    const int64_t size = slots.size();
    means = scratch.filled(size * width, 0.0);
    if (args.means) {
      for (int64_t k : slots) std::copy_n(args.means + k * width, width, means + slot[k] * width);
    } else {
      double* const sums = scratch.take<double>((size + threads) * width);
#pragma omp parallel for num_threads(threads)
      for (int piece = 0; piece < threads; ++piece)
        parts_of(piece, threads, [&](int64_t k, int64_t begin, int64_t end) {
          double* const sum = sums + (slot[k] + piece) * width;
          std::fill_n(sum, width, 0.0);
          for (int64_t i = begin; i < end; ++i) visit_row(args.x, order[i], [=](int64_t j, auto x) { sum[j] += x; });
        });
      for (int piece = 0; piece < threads; ++piece)
        parts_of(piece, threads, [&](int64_t k, int64_t, int64_t) {
          const double inverse = 1.0 / count(k), *sum = sums + (slot[k] + piece) * width;
          for (int64_t j = 0; j < width; ++j) means[slot[k] * width + j] += sum[j] * inverse;
        });
    }
    high = scratch.take<float>(size * stride), low = scratch.take<float>(size * stride);
    for (int64_t s = 0; s < size; ++s)
      for (int64_t j = 0; j < width; ++j) {
        high[s * stride + j] = means[s * width + j];
        low[s * stride + j] = means[s * width + j] - high[s * stride + j];
      }
  }

  double spread_of_means() {
    pulls = scratch.filled(slots.size() * stride, 0.f);
    if (!args.mean_weight) return 0;
    double *const centre = scratch.filled(width, 0.0), *const squares = scratch.filled(width, 0.0);
    for (int64_t k : slots)
      for (int64_t j = 0, end = count(k) >= 2 ? width : 0; j < end; ++j) centre[j] += means[slot[k] * width + j];
    for (int64_t k : slots) {
      const double factor = 2 * args.mean_weight * share / count(k), inverse = 1 / usable;
      for (int64_t j = 0, end = count(k) >= 2 ? width : 0; j < end; ++j) {
        const double gap = means[slot[k] * width + j] - centre[j] * inverse;
        squares[j] += gap * gap;
        pulls[slot[k] * stride + j] = gap * factor;
      }
    }
    return std::accumulate(squares, squares + width, 0.0);
  }

  void write_y(int64_t row, float* y) const {
    const int64_t k = args.ids[row];
    const float *first = high + slot[k] * stride, *second = low + slot[k] * stride, scale = row_scale(k);
    visit_row(args.x, row, [=](int64_t j, auto x) { y[j] = (x - first[j] - second[j]) * scale; });
  }

  // `dy` is a quarter of the spread's gradient in the row's Y.
  void write_gradient(int64_t row, const float* dy) const {
    const int64_t k = args.ids[row];
    const float factor = 4 * args.weight * share * row_scale(k), *pull = pulls + slot[k] * stride;
    float* const out = args.grad + row * width;
    for (int64_t j = 0; j < width; ++j) out[j] = dy[j] * factor + pull[j];
  }

  double gram_form() {
    Tiles tiles{n, 0, width, args.grad != nullptr, Tiles::kOneSweep, args.threads, scratch};
    tiles.load_rows([&](int64_t row, float* y) { write_y(row, y); });
    int32_t* const owner = scratch.filled(tiles.padded_rows, -1);
    std::copy_n(args.ids, n, owner);
    double* const spreads = scratch.filled(n, 0.0);
    tiles.sweep([](const Tile&) { return true; },
                [&](const Tile& t, float* gram) {
                  const Floats within = splat<float>(1 - 1 / usable), across = splat<float>(-1 / usable);
                  for (int64_t i = 0; i < t.rows.count; ++i) {
                    Floats own = {}, others = {};
                    for (int64_t j = 0; j < t.columns.count; j += kLanes) {
                      const Ints same = load(owner + t.columns.start + j) == owner[t.rows.start + i];
                      const Floats g = load(gram + i * tiles.size + j);
                      own += where(same, g * g), others += where(~same, g * g);
                      store(gram + i * tiles.size + j, g * (same ? within : across));
                    }
                    spreads[t.rows.start + i] += (1 + t.mirrored) * ((usable - 1) * sum_of(own) - sum_of(others));
                  }
                  if (args.grad) tiles.propagate(t, gram);
                });
    if (args.grad) {
#pragma omp parallel for num_threads(tiles.threads)
      for (int64_t row = 0; row < n; ++row) write_gradient(row, tiles.dz + row * tiles.stride);
    }
    return std::accumulate(spreads, spreads + n, 0.0) / usable;
  }

  // Calls `visit(first, rows)` for each chunk of these sorted rows, once it is in `y`.
  template <class Visit>
  void in_chunks(int64_t begin, int64_t end, float* y, Visit visit) const {
    for (int64_t first = begin; first < end; first += kChunk) {
      const int64_t rows = std::min(kChunk, end - first);
      for (int64_t i = 0; i < rows; ++i) write_y(order[first + i], y + i * stride);
      visit(first, rows);
    }
  }

  double covariance_form() {
    float* const chunks = scratch.filled(threads * 2 * kChunk * stride, 0.f);
    float* const gaps = covariances(chunks);
    if (args.exchange) exchange(gaps);
    const double spread = subtract_mean(gaps);
    if (!args.grad) return spread;
    const int64_t pieces = std::min<int64_t>(4 * threads, ceil_div(n, kChunk));
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t piece = 0; piece < pieces; ++piece) {
      [[maybe_unused]] FlushToZero flush;
      float *const y = chunks + thread_id() * 2 * kChunk * stride, *const dy = y + kChunk * stride;
      parts_of(piece, pieces, [&](int64_t k, int64_t begin, int64_t end) {
        in_chunks(begin, end, y, [&](int64_t first, int64_t rows) {
          std::fill_n(dy, rows * stride, 0.f);
          add_product(rows, width, width, {y, stride, 1}, gaps + slot[k] * width * stride, stride, dy, stride);
          for (int64_t i = 0; i < rows; ++i) write_gradient(order[first + i], dy + i * stride);
        });
      });
    }
    return spread;
  }

  // This rank's share of each covariance, [slots, width, stride]. Threads divide the rows as far as their sums take
  // no more memory than the input, and then the columns. Only the upper triangle is multiplied.
  float* covariances(float* chunks) {
    const int64_t pieces = std::clamp<int64_t>(n / width, 1, threads), bands = threads / pieces, area = width * stride;
    float* const sums = scratch.take<float>((slots.size() + pieces) * area);
    float* const result = scratch.take<float>(slots.size() * area);
#pragma omp parallel for num_threads(threads)
    for (int64_t task = 0; task < pieces * bands; ++task) {
      [[maybe_unused]] FlushToZero flush;
      float* const y = chunks + thread_id() * 2 * kChunk * stride;
      parts_of(task / bands, pieces, [&](int64_t k, int64_t begin, int64_t end) {
        float* const sum = sums + (slot[k] + task / bands) * area;
        in_chunks(begin, end, y, [&](int64_t first, int64_t rows) {
          for (int64_t j = task % bands * kPanel; j < width; j += bands * kPanel)
            (first > begin ? multiply_panel<true, float> : multiply_panel<false, float>)(
                std::min(j + kPanel, width), {y, 1, stride}, y + j, stride, rows, sum + j, stride, nullptr);
        });
      });
    }
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static, 8)
      for (int64_t i = 0; i < width; ++i) {
        for (int64_t k : slots) std::fill_n(result + slot[k] * area + i * stride, stride, 0.f);
        for (int64_t piece = 0; piece < pieces; ++piece)
          parts_of(piece, pieces, [&](int64_t k, int64_t, int64_t) {
            const float* const from = sums + (slot[k] + piece) * area + i * stride;
            float* const to = result + slot[k] * area + i * stride;
            for (int64_t j = i; j < width; ++j) to[j] += from[j];
          });
      }
#pragma omp for schedule(static, 1)
      for (int64_t first = 0; first < width; first += 16)  // Sixteen rows at a time read whole cache lines.
        for (int64_t k : slots)
          for (int64_t j = 0, end = std::min(first + 16, width); j < end; ++j)
            for (int64_t i = std::max(first, j + 1); i < end; ++i)
              result[slot[k] * area + i * stride + j] = result[slot[k] * area + j * stride + i];
    }
    return result;
  }

  void exchange(float* covariances) const {
    const int64_t rows = slots.size() * width;
    std::fill_n(args.shared, domains * width * width, 0.f);
    for (int64_t i = 0; i < rows; ++i) std::copy_n(covariances + i * stride, width, args.shared + i * width);
    args.exchange();
    for (int64_t i = 0; i < rows; ++i) std::copy_n(args.shared + i * width, width, covariances + i * stride);
  }

  // Turns the covariances into their gaps from the mean, and returns the sum of those squared.
  double subtract_mean(float* gaps) {
    double* const spreads = scratch.take<double>(width);
    const auto subtract_row = [&](int64_t i) {
      Floats squares = {};
      for (int64_t j = 0; j < width; j += kLanes) {
        Floats mean = {};
        for (int64_t k : slots) mean += load(gaps + (slot[k] * width + i) * stride + j);
        mean /= float(usable);
        for (int64_t k : slots) {
          float* const at = gaps + (slot[k] * width + i) * stride + j;
          const Floats gap = (load(at) - mean) * float(count(k) >= 2);  // A product, so that NaN gets through.
          squares += gap * gap;
          store(at, gap);
        }
      }
      spreads[i] = sum_of(squares);
    };
#pragma omp parallel for num_threads(threads)
    for (int64_t i = 0; i < width; ++i) subtract_row(i);
    return std::accumulate(spreads, spreads + width, 0.0);
  }
};

void coral(const CoralArgs& args) { Coral(args).run(); }

}  // namespace
}  // namespace fastdg
