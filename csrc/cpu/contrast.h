// InfoNCE and its gradient, in three sweeps over the tiles of the cosine matrix:
//   1. lse[i], the log-sum-exp of s = cosine / tau over i's negatives;
//   2. over the few tiles that hold positives, the loss softplus(lse[i] - s) and slope[i], its derivative in lse[i];
//   3. W, the summed loss's derivative in s plus its transpose, and W Z.
// Entries are sorted by label so that most tiles hold no positives. Inside, logarithms are to base 2.
//
// SupCon is sweeps 1 and 3 with every other entry as a negative. Its positives need only each class's sum.
#pragma once

#include "cpu/tiles.h"

namespace fastdg {
namespace {

// The ranks of `values` among their distinct values: these compare as the values do, in 32-bit lanes.
inline std::vector<int32_t> dense_ids(const int64_t* values, int64_t count) {
  std::vector<int64_t> sorted(values, values + count);
  std::sort(sorted.begin(), sorted.end());
  std::vector<int32_t> ids(count);
  for (int64_t i = 0; i < count; ++i)
    ids[i] = std::lower_bound(sorted.begin(), sorted.end(), values[i]) - sorted.begin();
  return ids;
}

class InfoNCE {
  static constexpr float kNever = -1e30f;  // Stands for log 0, and unlike -infinity can be subtracted from itself.
  static constexpr double kSmallTau =
      0.02;  // Below it exp(1 / tau) nears float32's range, so sums need a running shift.

  const InfoNCEArgs& args;
  const float scale = 1 / (args.tau * kLn2);
  const int64_t own = present(0, args.own);
  Scratch scratch;
  Tiles tiles{
      own,    present(args.own, args.x.count), args.x.width, args.grad != nullptr, Tiles::kSeveralSweeps, args.threads,
      scratch};

  // By position in Z. Positives share a key and differ in part. Padding has the label and the key -1.
  template <class T>
  T* column(T value) {
    return scratch.filled(tiles.padded_rows, value);
  }
  int64_t* const entry = column<int64_t>(-1);
  int32_t *const label = column(-1), *const key = column(-1), *const part = column(0);
  double* const inverse_norm = column(0.0);
  float *const shift = column(args.tau < kSmallTau ? kNever : 0.f), *const sum = column(0.f), *const lse = column(0.f);
  float *const slope = column(0.f), *const loss = column(0.f), *const pairs = column(0.f);

 public:
  explicit InfoNCE(const InfoNCEArgs& args) : args(args) {}

  void run() {
    arrange();
    tiles.load_rows([&](int64_t i, float* z) {
      visit_row(args.x, entry[i], [=](int64_t k, auto value) { z[k] = value; });
      inverse_norm[i] = normalise(z, round_up(args.x.width, kLanes));
    });
    // Every rank sees every entry, so all of them return here or none does.
    if (std::isnan(std::accumulate(inverse_norm, inverse_norm + tiles.padded_rows, 0.0))) {
      *args.loss = NAN;
      if (args.tau_slope) *args.tau_slope = NAN;
      if (args.grad) std::fill_n(args.grad, args.own * args.x.width, NAN);
      return;
    }

    const bool small_tau = args.tau < kSmallTau;
    tiles.sweep(
        [&](const Tile& t) { return has_negatives(t); },
        [&](const Tile& t, float* cos) { small_tau ? add_negatives<true>(t, cos) : add_negatives<false>(t, cos); });
    for (int64_t i = 0; i < own; ++i) lse[i] = sum[i] > 0 ? shift[i] + std::log2(double(sum[i])) : kNever;
    if (args.supcon)
      add_classes();
    else
      tiles.sweep([&](const Tile& t) { return has_positives(t); },
                  [&](const Tile& t, float* cos) { add_positives(t, cos); });

    double totals[2] = {std::accumulate(loss, loss + own, 0.0), std::accumulate(pairs, pairs + own, 0.0)};
    if (args.exchange) exchange(totals);
    const double divisor = args.mean ? std::max(totals[1], 1.0) : 1.0;
    *args.loss = totals[0] / divisor;
    if (!args.grad) return;

    if (!small_tau)  // One exponential then serves a pair both ways.
      for (int64_t i = 0; i < tiles.padded_rows; ++i) slope[i] = slope[i] > 0 ? slope[i] * std::exp2(-lse[i]) : 0;
    tiles.sweep([&](const Tile& t) { return has_negatives(t) || has_positives(t); },
                [&](const Tile& t, float* cos) {
                  small_tau ? to_weights<true>(t, cos) : to_weights<false>(t, cos);
                  tiles.propagate(t, cos);
                });
    write_gradient(1 / (args.tau * divisor));
  }

 private:
  int64_t present(int64_t begin, int64_t end) const {
    return args.mask ? std::count(args.mask + begin, args.mask + end, true) : end - begin;
  }

  // Orders the unmasked entries by label: this rank's, then the others'.
  void arrange() {
    if (!args.x.count) return;
    const int64_t rows = args.x.count / args.width, own_rows = args.own / args.width;
    const std::vector<int32_t> labels = dense_ids(args.labels, rows),
                               parts = dense_ids(args.domains, args.domains ? rows : 0);
    std::vector<int64_t> order(rows);
    for (int64_t row = 0; row < rows; ++row) order[row] = int64_t(labels[row]) << 32 | row;
    std::sort(order.begin(), order.begin() + own_rows);
    std::sort(order.begin() + own_rows, order.end());
    for (int64_t rank = 0, at = 0; rank < rows; ++rank) {
      if (rank == own_rows) at = tiles.others_start;
      const int64_t row = order[rank] & 0xffffffff;
      for (int64_t e = row * args.width; e < (row + 1) * args.width; ++e) {
        if (args.mask && !args.mask[e]) continue;
        entry[at] = e;
        label[at] = args.supcon ? at : labels[row];
        key[at] = args.matched ? rank : labels[row];
        part[at] = args.domains ? parts[row] : at;
        ++at;
      }
    }
  }

  static int64_t last(const Block& block) { return block.start + block.count - 1; }
  bool has_negatives(const Tile& t) const {
    return label[t.rows.start] != label[last(t.columns)] || label[last(t.rows)] != label[t.columns.start];
  }
  bool has_positives(const Tile& t) const {
    return !args.supcon && key[t.rows.start] <= key[last(t.columns)] && key[t.columns.start] <= key[last(t.rows)];
  }
  FASTDG_INLINE static Ints differ(const int32_t* labels, int32_t own) {
    return (load(labels) != own) & (load(labels) >= 0);
  }
  FASTDG_INLINE Ints positives(int64_t i, int64_t j) const {
    return (load(key + j) == key[i]) & (load(part + j) != part[i]);
  }

  // Raises each shift to the tile's largest negative, and rescales the sums so far.
  void raise_shifts(const Tile& t, const float* cos) {
    const int64_t j0 = t.columns.start;
    for (int64_t i = t.rows.start; i <= last(t.rows); ++i, cos += tiles.size) {
      Floats peak = splat(shift[i]);
      for (int64_t j = 0; j < t.columns.count; j += kLanes) {
        const Floats s = differ(label + j0 + j, label[i]) ? load(cos + j) * scale : splat(kNever);
        peak = max(peak, s);
        if (!t.mirrored) continue;
        const Floats before = load(shift + j0 + j), after = max(before, s);
        if (!any(after > before)) continue;
        store(sum + j0 + j, load(sum + j0 + j) * exp2(before - after));
        store(shift + j0 + j, after);
      }
      sum[i] *= std::exp2(shift[i] - max_of(peak));
      shift[i] = max_of(peak);
    }
  }

  template <bool shifted>
  void add_negatives(const Tile& t, const float* cos) {
    if (shifted) raise_shifts(t, cos);
    const int64_t j0 = t.columns.start, count = t.columns.count;
    const int32_t* labels = label + j0;
    const float *shifts = shift + j0, scale = this->scale;
    float* sums = sum + j0;
    const bool mirrored = t.mirrored;
    for (int64_t i = t.rows.start; i <= last(t.rows); ++i, cos += tiles.size) {
      const int32_t own_label = label[i];
      const float own_shift = shifted ? shift[i] : 0;
      Floats total = {};
      for (int64_t j = 0; j < count; j += kLanes) {
        const Ints negative = differ(labels + j, own_label);
        const Floats s = load(cos + j) * scale, term = where(negative, exp2(s - own_shift));
        total += term;
        if (mirrored) add_to(sums + j, shifted ? where(negative, exp2(s - load(shifts + j))) : term);
      }
      sum[i] += sum_of(total);
    }
  }

  struct Pair {
    Floats loss, slope;
  };
  FASTDG_INLINE static Pair pair(Ints positive, Floats margin) {  // softplus and sigmoid of lse - s.
    const Floats tail = exp2(min(margin, -margin));
    return {where(positive, max(margin, Floats{}) * kLn2 + log1p(tail)),
            where(positive, (margin > 0 ? splat(1.f) : tail) / (1 + tail))};
  }

  // Calls `visit(j)` on the vectors of the tile's columns whose keys, which ascend, reach i's.
  template <class Visit>
  FASTDG_INLINE void near(const Tile& t, int64_t i, Visit visit) const {
    if (args.supcon) return;
    for (int64_t j = t.columns.start, end = last(t.columns); j <= end && key[j] <= key[i]; j += kLanes)
      if (key[std::min(j + kLanes - 1, end)] >= key[i]) visit(j);
  }

  void add_positives(const Tile& t, const float* cos) {
    for (int64_t i = t.rows.start; i <= last(t.rows); ++i, cos += tiles.size) {
      Floats losses = {}, slopes = {}, count = {};
      near(t, i, [&](int64_t j) {
        const Ints positive = positives(i, j);
        const Floats s = load(cos + (j - t.columns.start)) * scale, one = where(positive, splat(1.f));
        const Pair forward = pair(positive, lse[i] - s);
        losses += forward.loss, slopes += forward.slope, count += one;
        if (!t.mirrored) return;
        const Pair backward = pair(positive, load(lse + j) - s);
        add_to(loss + j, backward.loss), add_to(slope + j, backward.slope), add_to(pairs + j, one);
      });
      loss[i] += sum_of(losses), slope[i] += sum_of(slopes), pairs[i] += sum_of(count);
    }
  }

  // Each anchor's loss, and its positives' part of the gradient, from the mean of the rest of its class.
  void add_classes() {
    const int64_t length = round_up(args.x.width, kLanes);
    float *const total = scratch.take<float>(length), *const others = scratch.take<float>(length);
    for (int64_t begin = 0, end; begin < own; begin = end) {
      end = std::upper_bound(key + begin, key + own, key[begin]) - key;
      if (end - begin < 2) continue;
      std::fill_n(total, length, 0.f);
      for (int64_t i = begin; i < end; ++i)
        for (int64_t k = 0; k < length; k += kLanes) add_to(total + k, load(tiles.z + i * tiles.stride + k));
      const float share = 1.f / (end - begin - 1);
      for (int64_t i = begin; i < end; ++i) {
        const float* z = tiles.z + i * tiles.stride;
        for (int64_t k = 0; k < length; k += kLanes) store(others + k, (load(total + k) - load(z + k)) * share);
        loss[i] = (lse[i] - dot(z, others, length) * scale) * kLn2, slope[i] = pairs[i] = 1;
        for (int64_t k = 0; args.grad && k < length; k += kLanes)
          store(tiles.dz + i * tiles.stride + k, -2 * load(others + k));
      }
    }
  }

  template <bool shifted>
  void to_weights(const Tile& t, float* cos) const {
    const int64_t j0 = t.columns.start, count = t.columns.count;
    const int32_t* labels = label + j0;
    const float *slopes = slope + j0, *lses = lse + j0, scale = this->scale;
    for (int64_t i = t.rows.start; i <= last(t.rows); ++i, cos += tiles.size) {
      float pull[Tiles::kLargest];
      near(t, i, [&](int64_t j) {
        const Floats s = load(cos + (j - j0)) * scale;
        store(pull + (j - j0),
              pair(positives(i, j), lse[i] - s).slope + pair(positives(i, j), load(lse + j) - s).slope);
      });
      const int32_t own_label = label[i];
      const float own_slope = slope[i], own_lse = lse[i];
      for (int64_t j = 0; j < count; j += kLanes) {
        const Floats s = load(cos + j) * scale;
        const Floats push = shifted ? own_slope * exp2(s - own_lse) + load(slopes + j) * exp2(s - load(lses + j))
                                    : (own_slope + load(slopes + j)) * exp2(s);
        store(cos + j, where(differ(labels + j, own_label), push));
      }
      near(t, i, [&](int64_t j) { add_to(cos + (j - j0), -load(pull + (j - j0))); });
    }
  }

  void exchange(double* totals) {
    float *all_lse = args.stats, *all_slopes = args.stats + args.x.count;
    for (int64_t i = 0; i < own; ++i) all_lse[entry[i]] = lse[i] * kLn2, all_slopes[entry[i]] = slope[i];
    std::copy_n(totals, 2, args.totals);
    args.exchange();
    std::copy_n(args.totals, 2, totals);
    for (int64_t i = tiles.others_start; i < tiles.padded_rows && entry[i] >= 0; ++i)
      lse[i] = std::max(all_lse[entry[i]] / kLn2, kNever), slope[i] = all_slopes[entry[i]];
  }

  // The normalisation's Jacobian: drop the part along the row, and divide by its length.
  void write_gradient(double factor) {
    const int64_t width = args.x.width;
    for (int64_t e = 0; args.mask && e < args.own; ++e)
      if (!args.mask[e]) std::fill_n(args.grad + e * width, width, 0.f);
#pragma omp parallel for num_threads(tiles.threads)
    for (int64_t i = 0; i < own; ++i) {
      const float *z = tiles.z + i * tiles.stride, *dz = tiles.dz + i * tiles.stride;
      const float along = dot(z, dz, round_up(width, kLanes)), length = factor * inverse_norm[i];
      float* out = args.grad + entry[i] * width;
      for (int64_t k = 0; k < width; ++k) out[k] = (dz[k] - along * z[k]) * length;
      sum[i] = along;
    }
    if (args.tau_slope) *args.tau_slope = -std::accumulate(sum, sum + own, 0.0) * factor / (2 * args.tau);
  }
};

void infonce(const InfoNCEArgs& args) { InfoNCE(args).run(); }

}  // namespace
}  // namespace fastdg
