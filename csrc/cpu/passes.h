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
  int64_t domains;
  const float* gammas;  // Ascending.
  int gamma_count;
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

struct Segment {  // A row of `segments` in fastdg/matching/_groups.py.
  int64_t query_start, queries, candidate_start, candidates, first_row, column;
};

struct NearestArgs {
  Rows x;
  const int64_t* order;
  const Segment* segments;
  int64_t segment_count;
  int64_t* table;
  int64_t columns;
  std::atomic<bool>* gave_up;  // If given, a row that is not finite or could overflow sets it, and ends the search.
  int threads;
};

struct Points {  // As in fastdg/matching/_points.py.
  Rows x;
  const double* scales;  // Or null.
  const double* extra;   // Or null.
  double scale(int64_t row) const { return scales ? scales[row] : 1; }
};

struct NeighboursArgs {
  Points queries, keys;  // There are from `k` to 2^31 keys.
  bool same;             // The queries are the keys.
  double gain;           // No row is longer than its inverse.
  int64_t k;
  double* measures;  // [queries, k], like `places`.
  int64_t* places;
  int threads;
};

struct Passes {
  void (*infonce)(const InfoNCEArgs&);
  void (*coral)(const CoralArgs&);
  void (*mmd)(const MMDArgs&);
  void (*distance)(const DistanceArgs&);
  void (*nearest)(const NearestArgs&);
  void (*neighbours)(const NeighboursArgs&);
  void (*mix)(const MixArgs&, int threads);
  void (*augment)(const AugmentArgs&, int threads);
};

extern const Passes passes4, passes8, passes16;  // By float32 lanes in a vector.

}  // namespace fastdg
