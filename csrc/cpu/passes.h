// The CPU passes' arguments. Python has checked every shape and dtype; pointers are to contiguous tensors.
#pragma once

#include <atomic>
#include <functional>

#include "augment_args.h"
#include "common.h"
#include "mix.cuh"

namespace fastdg {

// fastdg/losses/_contrast.py gives the meaning of these.
struct InfoNCEArgs {
  Rows x;                  // One row for each entry.
  const int64_t* labels;   // One for each `width` entries.
  const int64_t* domains;  // Or null.
  const bool* mask;        // Or null.
  bool matched;            // Positives are runs of `width` entries, instead of entries with one label.
  int64_t width, own;
  double tau;
  bool mean;
  float* loss;
  float* grad;  // [own, x.width], or null.
  float* stats;
  double* totals;
  std::function<void()> exchange;  // Empty, like `stats` and `totals`, when there are no other ranks.
  int threads;
  bool supcon;       // It takes flat rows, and no other ranks.
  float* tau_slope;  // The own entries' part of the derivative in `tau`, or null.
};

// fastdg/losses/mmd.py gives the meaning of these.
struct MMDArgs {
  Rows x;
  const int64_t* ids;
  const bool* mask;  // [x.count], or null.
  int64_t domains;
  const float* gammas;  // Ascending.
  int gamma_count;
  bool relative, unbiased;
  float* loss;
  float* grad;  // [x.count, x.width], or null.
  int threads;
};

// fastdg/losses/coral.py gives the meaning of these.
struct CoralArgs {
  Rows x;
  const int64_t* ids;
  int64_t domains;
  bool gram;
  double weight, mean_weight;
  float* loss;
  float* grad;  // [x.count, x.width], or null.
  const int32_t* counts;
  const double* means;
  float* shared;                   // [domains, x.width, x.width]
  std::function<void()> exchange;  // Sums `shared` over the ranks. Empty, like the three above, without other ranks.
  int threads;
};

struct DistanceArgs {
  enum Metric { kSquared, kL1, kCosine };  // As METRICS in fastdg/losses/match_distance.py.
  Rows x;                                  // One row for each entry.
  const bool* mask;                        // Or null.
  int64_t entries;                         // In a row of matches.
  Metric metric;
  float* loss;
  float* grad;  // Or null.
  int threads;
};

// fastdg/matching/_searches.py gives the meaning of these three.
struct Segment {
  int64_t query_start, queries, key_start, keys, first_row, column;
};

struct Points {
  Rows x;
  const double* scales;  // Or null.
  const double* extra;   // Or null.
  double scale(int64_t row) const { return scales ? scales[row] : 1; }
  double extra_of(int64_t row) const { return extra ? extra[row] : 0; }
};

struct SearchArgs {
  Points queries, keys;
  bool same_rows;  // Queries and keys have the same values and scales.
  const int64_t *query_order, *key_order;
  const Segment* segments;
  int64_t segment_count, columns, k;
  int64_t* places;
  double* measures;  // Or null.
  int dropped_bits;  // Up to 16.
  double gain;
  std::atomic<bool>* out_of_range;  // A row that is not finite or could overflow sets it, and ends the search.
  int threads;
};

// A key in a query's list. It is here because std::sort cannot inline a comparison made for another instruction set.
struct Waiting {
  float lower;
  uint32_t key;    // Its place in the segment.
  double measure;  // Or -1, until it is needed.
  bool operator<(const Waiting& b) const { return measure < b.measure || (measure == b.measure && key < b.key); }
};

struct Passes {
  void (*infonce)(const InfoNCEArgs&);
  void (*coral)(const CoralArgs&);
  void (*mmd)(const MMDArgs&);
  void (*distance)(const DistanceArgs&);
  void (*search)(const SearchArgs&);
  void (*mix)(const MixArgs&, int threads);
  void (*augment)(const AugmentArgs&, int threads);
};

extern const Passes passes4, passes8, passes16;  // By float32 lanes in a vector.

}  // namespace fastdg
