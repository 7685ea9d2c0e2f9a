// The exact k nearest keys of each query, in each segment. fastdg/matching/_searches.py poses the problem.
//
// Keys are ranked by (|c|^2 + extra) / 2 - q.c, half the measure less a constant. The product is taken in int16, at
// twice the speed of float32, on centred rows scaled to one length. Its worst error is known, so each score is an
// interval. A query's limit is the k-th lowest upper bound so far. Keys whose lower bound is within it wait in a list,
// and direct differences in float64 settle among them. The answer does not depend on the order of the tiles.
#pragma once

#include "cpu/product.h"

namespace fastdg {
namespace {

constexpr int64_t kKeyBlock = 192;     // A tile's operands and results stay in L2.
constexpr float kInt16Length = 32000;  // Of a row in int16. The product of two cannot overflow int32.
constexpr float kSmallestSquare = 1e-28f, kLargestSquare = 1e36f, kNoLimit = 1e38f;
constexpr double kCosineFloor = 1e-28;  // As in _searches.py.

// Writes `row` to `out` in multiples of `step`, and returns its squared length. `width` is a multiple of 2 * kLanes.
FASTDG_INLINE float to_int16(const float* row, int64_t width, int32_t* out, float& step) {
  const float square = dot(row, row, width);
  step = std::sqrt(std::max(square, kSmallestSquare)) / kInt16Length;
  const float scale = 1 / step;
  for (int64_t k = 0, half = width / 2; k < half; k += kLanes) {  // Which entries share a lane does not matter.
    const auto low = Vector<uint32_t>(load(row + k) * scale + kRounder);
    const auto high = Vector<uint32_t>(load(row + half + k) * scale + kRounder);
    store(out + k, Ints((low & 0xffff) | high << 16));
  }
  return square;
}

// `width` is a multiple of 2 * kLanes.
FASTDG_INLINE double sum_of_squares(const double* row, int64_t width) {
  constexpr int lanes = kLanes / 2;
  VectorOf<double, lanes>::type sums[4] = {};
  for (int64_t k = 0; k < width; k += 4 * lanes)
    for (int i = 0; i < 4; ++i) sums[i] += load<lanes>(row + k + i * lanes) * load<lanes>(row + k + i * lanes);
  double total = 0;
  for (int i = 0; i < lanes; ++i) total += (sums[0][i] + sums[1][i]) + (sums[2][i] + sums[3][i]);
  return total;
}

// Inlined by force: GCC otherwise finds that the call has no effect, and drops it.
FASTDG_INLINE void prefetch_row(const Rows& x, int64_t index) {
  const int64_t size = x.dtype == Dtype::Float32 ? 4 : x.dtype == Dtype::Float64 ? 8 : 2;
  const char* start = static_cast<const char*>(x.data) + index * x.row_stride * size;
  for (int64_t at = 0; at < std::min<int64_t>(x.width * size, 1024); at += 64) __builtin_prefetch(start + at);
}

// Puts `value` in place of the greatest of a heap.
FASTDG_INLINE void replace_top(float* heap, int64_t size, float value) {
  int64_t at = 0;
  for (int64_t child = 1; child < size; at = child, child = 2 * at + 1) {
    child += child + 1 < size && heap[child] < heap[child + 1];
    if (!(value < heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = value;
}

// Packed queries and keys, and each query's list. It is one thread's or, if it has a whole segment, all threads'.
struct Board {
  struct Copies {
    uint64_t print;
    int64_t first, count;
  };
  static constexpr int64_t kCopySlots = 1 << 13;
  static int64_t room_for(int64_t k) { return k + k / 2 + 8; }

  int64_t k, room, width, depth, stride;
  float *row_centres[2], *gap, gap_square = 0;  // `gap` is from the keys' centre to the queries'.
  double* centres[2];                           // Of queries and of keys, times the gain.
  int32_t *panels, *key_rows, *counts;
  float *step, *base, *slack;           // Of keys. `base` is less `slack`, which covers float32's rounding.
  float *query_step, *limits, *uppers;  // `uppers` has a heap of k upper bounds for each query.
  uint32_t* last_key;                   // No later key can enter this query's list.
  Waiting* lists;
  Copies* copies;

  Board(int64_t columns, int64_t k, int64_t queries, int64_t keys, Scratch& scratch) : k(k), room(room_for(k)) {
    width = round_up(std::max<int64_t>(columns, 1), 2 * kLanes), depth = width / 2, stride = padded_stride(depth);
    queries = round_up(queries, kPanel), keys = round_up(keys, kPanel);
    for (float** array : {&row_centres[0], &row_centres[1], &gap}) *array = scratch.take<float>(width);
    for (double*& array : centres) array = scratch.take<double>(width);
    for (float** array : {&query_step, &limits}) *array = scratch.filled(queries, 0.f);
    for (float** array : {&step, &base, &slack}) *array = scratch.filled(keys, INFINITY);
    panels = scratch.take<int32_t>(queries * depth), key_rows = scratch.take<int32_t>(keys * stride);
    counts = scratch.take<int32_t>(queries), last_key = scratch.take<uint32_t>(queries);
    uppers = scratch.take<float>(queries * k);
    lists = scratch.take<Waiting>(queries * room), copies = scratch.take<Copies>(kCopySlots);
  }
};

// One thread's work on a board.
class Searcher : Board {
  static constexpr int64_t kCentreSamples = 16;
  enum Side { kQueries, kKeys };

  const SearchArgs& args;
  const double gain = args.gain;  // A power of two, so it rounds nothing.
  // In an int16 product each entry is off by up to a half. The last term is for float32's rounding of a score.
  const float product_error = kInt16Length * 1.01f * std::sqrt(float(width)) + width / 4.f + 0.05f * kInt16Length;
  const float sum_error = (width / kLanes + 24) * 0x1p-23f;
  // Scores this close can have one measure: scaling rounds the rows, and float64 underflows or overflows.
  const double scaled = args.queries.scales || args.keys.scales ? 1e-21 + kCosineFloor * gain * gain : 0;
  const float least_gap = gain < 1e-153 ? 1e30 : std::min(1e30, scaled + 0x1p-1022 * gain * gain);
  float* row;
  double *exact, *difference;
  int32_t *query_rows, *products;
  const int64_t *queries = nullptr, *keys = nullptr;  // The rows of the board's queries, and of the segment's keys.
  int64_t key_count = 0, passed = 0, copy_slots = 0;  // The board's keys follow `passed` others.

 public:
  Searcher(const SearchArgs& args, const Board& board, Scratch& scratch) : Board(board), args(args) {
    row = scratch.filled(width, 0.f), exact = scratch.filled(width, 0.0), difference = scratch.filled(width, 0.0);
    query_rows = scratch.filled(kPanel * stride, 0), products = scratch.take<int32_t>(kKeyBlock * kPanel);
  }

  // `count` queries from `first` against each segment that shares them. Keys are packed a block at a time, in cache.
  void run(const Segment* begin, const Segment* end, int64_t first, int64_t count) {
    take_queries(*begin, first, count);
    pack_queries(0, count);
    for (const Segment* segment = begin; segment != end; ++segment) {
      take_keys(*segment);
      clear(0, count);
      const int64_t block = round_up(ceil_div(key_count, ceil_div(key_count, kKeyBlock)), kBlockRows);
      for (; passed < key_count; passed += block) {
        const int64_t size = std::min(block, key_count - passed);
        pack_keys(0, size);
        if (*args.out_of_range) return;
        drop_copies(size);
        scan<false>(0, count, 0, size);
      }
      finish(*segment, first, 0, count);
    }
  }

  void take_queries(const Segment& segment, int64_t first, int64_t count) {
    queries = args.query_order + segment.query_start + first;
    find_centre(kQueries, queries, count);
  }

  void take_keys(const Segment& segment) {
    keys = args.key_order + segment.key_start, key_count = segment.keys, passed = 0;
    find_centre(kKeys, keys, segment.keys);
    for (int64_t d = 0; d < width; ++d) gap[d] = centres[kQueries][d] - centres[kKeys][d];
    gap_square = std::max(in_range(dot(gap, gap, width)), kSmallestSquare);
    for (copy_slots = 1; copy_slots < std::min(segment.keys, kCopySlots);) copy_slots *= 2;
    std::fill_n(copies, copy_slots, Copies{});
  }

  void pack_queries(int64_t begin, int64_t end) {
    for (int64_t q = begin; q < end; q += kPanel) {
      for (int64_t i = q; i < std::min(q + kPanel, end); ++i) {
        if (i + 2 < end) prefetch_row(args.queries.x, queries[i + 2]);
        quantise(kQueries, queries[i], query_rows + (i - q) * stride, query_step[i]);
      }
      pack_panel(query_rows, stride, depth, panels + q * depth);
    }
  }

  void pack_keys(int64_t begin, int64_t end) {
    const int64_t* const keys = this->keys + passed;
    const float gap_length = std::sqrt(gap_square);
    for (int64_t c = begin; c < end; ++c) {
      if (passed + c + 2 < key_count) prefetch_row(args.keys.x, keys[c + 2]);
      const float square = quantise(kKeys, keys[c], key_rows + c * stride, step[c]), length = step[c] * kInt16Length;
      const float extra = in_range(args.keys.extra_of(keys[c]) * gain * gain);
      slack[c] = sum_error * (length * (length + gap_length) + extra);
      base[c] = (square + extra) / 2 - dot(row, gap, width) - slack[c];
    }
  }

  // A key that follows k equal ones is no query's answer, and without this each query would measure them all.
  void drop_copies(int64_t count) {
    for (int64_t c = 0; c < count; ++c) {
      const uint64_t print = uint64_t(bits_as<uint32_t>(base[c])) << 32 | bits_as<uint32_t>(step[c]);
      Copies& seen = copies[print * 0x9e3779b97f4a7c15 >> 48 & (copy_slots - 1)];
      if (seen.print != print || !equal_keys(seen.first, keys[passed + c]))
        seen = {print, keys[passed + c], 1};
      else if (++seen.count > k)
        base[c] = INFINITY;
    }
  }

  void clear(int64_t begin, int64_t end) {
    for (int64_t q = begin; q < end; ++q) limits[q] = kNoLimit, counts[q] = 0, last_key[q] = UINT32_MAX;
    std::fill(uppers + begin * k, uppers + end * k, kNoLimit);
    std::fill(limits + end, limits + round_up(end, kPanel), -INFINITY);  // A lane with no query takes nothing.
  }

  // Queries, one in each lane, against a block of keys and, if `mirrored`, the other way round too.
  template <bool mirrored>
  void scan(int64_t begin, int64_t end, int64_t first, int64_t size) {
    const float *const base = this->base, *const step = this->step, *const limits = this->limits;
    for (int64_t q = begin; q < end; q += kPanel) {
      int16_inner_products()(size, kPanel, depth, key_rows + first * stride, stride, panels + q * depth, products,
                             kPanel);
      if (limits[q] == kNoLimit && k <= size) guess_limits(q, first, size);
      const Floats bounds[2] = {load(limits + q), load(limits + q + kLanes)};
      Floats steps[2], errors[2];
      for (int h = 0; h < 2; ++h) steps[h] = load(query_step + q + h * kLanes), errors[h] = steps[h] * product_error;
      struct {
        uint32_t key, lanes, mirror_lanes;
      } hits[kKeyBlock], *last = hits;  // Gathered without a branch, which would often be mispredicted.
      for (int64_t c = first; c < first + size; ++c) {
        uint32_t lanes = 0, mirror_lanes = 0;
        for (int h = 0; h < 2; ++h) {
          const int64_t at = h * kLanes;
          const Floats most = step[c] * (to_floats(load(products + (c - first) * kPanel + at)) * steps[h] + errors[h]);
          lanes |= lane_bits(base[c] - most <= bounds[h]) << at;
          if (mirrored) mirror_lanes |= lane_bits(load(base + q + at) - most <= limits[c]) << at;
        }
        *last = {uint32_t(c), lanes, mirror_lanes};
        last += (lanes | mirror_lanes) != 0;
      }
      for (auto* hit = hits; hit != last; ++hit) {
        const int32_t* const product = products + (hit->key - first) * kPanel;
        for (uint32_t left = hit->lanes; left; left &= left - 1)
          offer(q + __builtin_ctz(left), hit->key, product[__builtin_ctz(left)]);
        for (uint32_t left = hit->mirror_lanes; mirrored && left; left &= left - 1)
          offer(hit->key, q + __builtin_ctz(left), product[__builtin_ctz(left)]);
      }
    }
  }

  // `first` is the place in the segment of the board's first query.
  void finish(const Segment& segment, int64_t first, int64_t begin, int64_t end) {
    for (int64_t q = begin; q < end; ++q) {
      drop_beaten(q);
      if (counts[q] > 1 || args.measures) settle(q);
      const int64_t out = ((segment.first_row + first + q) * args.columns + segment.column) * args.k;
      for (int64_t i = 0; i < counts[q]; ++i) {
        args.places[out + i] = keys[lists[q * room + i].key];
        if (args.measures) args.measures[out + i] = lists[q * room + i].measure;
      }
    }
  }

 private:
  const Points& points(Side side) const { return side == kQueries ? args.queries : args.keys; }

  // Whether float32 holds these rows times the gain, so that centring them rounds just once.
  bool fits_float(const Points& p) const {
    return p.x.dtype != Dtype::Float64 && !p.scales && gain > 1e-30 && gain < 1e30;
  }

  float in_range(float square) const {
    if (!(square < kLargestSquare)) *args.out_of_range = true;
    return square;
  }

  // Any point near the rows keeps the intervals narrow, so a few of them are enough.
  void find_centre(Side side, const int64_t* rows, int64_t count) {
    const Points& p = points(side);
    const int64_t samples = std::min(count, kCentreSamples);
    double* const sum = centres[side];
    std::fill_n(sum, width, 0.0);
    for (int64_t i = 0; i < samples; ++i) prefetch_row(p.x, rows[i * count / samples]);
    for (int64_t i = 0; i < samples; ++i) {
      const double share = p.scale(rows[i * count / samples]) * gain / samples;
      visit_row(p.x, rows[i * count / samples], [=](int64_t d, auto value) { sum[d] += value * share; });
    }
    if (!fits_float(p)) return;
    std::copy_n(sum, width, row_centres[side]);
    std::copy_n(row_centres[side], width, sum);
  }

  // Leaves the centred row in `row` and, in multiples of `unit`, in `out`. Returns its squared length.
  float quantise(Side side, int64_t index, int32_t* out, float& unit) const {
    const Points& p = points(side);
    const auto centred = [&](const auto* centre, auto factor) {
      visit_row(p.x, index, [=, to = row](int64_t d, auto value) { to[d] = value * factor - centre[d]; });
    };
    fits_float(p) ? centred(row_centres[side], float(gain)) : centred(centres[side], p.scale(index) * gain);
    return in_range(to_int16(row, width, out, unit));
  }

  __attribute__((noinline)) bool equal_keys(int64_t a, int64_t b) const {
    const Points& p = args.keys;
    int differ = p.scale(a) != p.scale(b) || p.extra_of(a) != p.extra_of(b);
    visit_row(p.x, a, [to = exact](int64_t d, auto value) { to[d] = value; });
    visit_row(p.x, b, [&differ, other = exact](int64_t d, auto value) { differ |= value != other[d]; });
    return !differ;
  }

  // The limit that follows from k keys with scores up to `upper`. It lets in keys that tie with them once float64 has
  // rounded and up to 16 bits are dropped.
  template <class T>
  FASTDG_INLINE T limit_from(T upper, T unit) const {
    return upper + (0x1p-30f * (unit * kInt16Length * (unit * kInt16Length) + gap_square) + least_gap);
  }

  // The best keys of k parts of a tile give a first limit, which saves the lists most of that tile.
  void guess_limits(int64_t q, int64_t first, int64_t size) {
    const int32_t* product = products;
    Floats steps[2], errors[2], worst[2];
    for (int h = 0; h < 2; ++h)
      steps[h] = load(query_step + q + h * kLanes), errors[h] = steps[h] * product_error, worst[h] = splat(-INFINITY);
    for (int64_t part = 1, c = first; part <= k; ++part) {
      Floats best[2] = {splat(INFINITY), splat(INFINITY)};
      for (const int64_t end = first + part * size / k; c < end; ++c, product += kPanel)
        for (int h = 0; h < 2; ++h) {
          const Floats least = step[c] * (to_floats(load(product + h * kLanes)) * steps[h] - errors[h]);
          best[h] = min(best[h], base[c] + 2 * slack[c] - least);
        }
      for (int h = 0; h < 2; ++h) worst[h] = max(worst[h], best[h]);
    }
    for (int h = 0; h < 2; ++h)
      store(limits + q + h * kLanes, min(load(limits + q + h * kLanes), limit_from(worst[h], steps[h])));
  }

  FASTDG_INLINE void offer(int64_t q, int64_t c, int32_t product) {
    const float unit = step[c] * query_step[q], lower = base[c] - unit * (product + product_error);
    if (lower > limits[q] || passed + c > last_key[q]) return;
    const float upper = lower + 2 * (slack[c] + unit * product_error);
    if (float* const heap = uppers + q * k; upper < heap[0]) {
      replace_top(heap, k, upper);
      limits[q] = std::min(limits[q], limit_from(heap[0], query_step[q]));
    }
    lists[q * room + counts[q]] = {lower, uint32_t(passed + c), -1};
    if (++counts[q] < room) return;
    drop_beaten(q);
    if (counts[q] > (k + room) / 2) settle(q);
  }

  void drop_beaten(int64_t q) {
    Waiting* const list = lists + q * room;
    const float limit = limits[q];
    int32_t kept = 0;
    for (int32_t i = 0, count = counts[q]; i < count; ++i) list[kept] = list[i], kept += list[i].lower <= limit;
    counts[q] = kept;
  }

  // Leaves the list's best k, in order. There is one copy of this code, so that equal rows round alike.
  __attribute__((noinline)) void settle(int64_t q) {
    double *const query = exact, *const difference = this->difference;
    const double own_scale = args.queries.scale(queries[q]);
    visit_row(args.queries.x, queries[q], [=](int64_t d, auto value) { query[d] = value * own_scale; });
    const uint64_t dropped = (uint64_t(1) << args.dropped_bits) - 1;
    Waiting *const list = lists + q * room, *const end = list + counts[q];
    for (Waiting* entry = list; entry != end; ++entry) {
      if (entry->measure >= 0) continue;
      if (entry + 1 != end) prefetch_row(args.keys.x, keys[entry[1].key]);
      const int64_t key = keys[entry->key];
      const double scale = args.keys.scale(key);
      visit_row(args.keys.x, key, [=](int64_t d, auto value) { difference[d] = value * scale - query[d]; });
      double measure = sum_of_squares(difference, width) + args.keys.extra_of(key);
      if (args.keys.scales && measure < kCosineFloor) measure = 0;
      entry->measure = bits_as<double>((bits_as<uint64_t>(measure) + (dropped + 1) / 2) & ~dropped);
    }
    std::sort(list, end);
    if (counts[q] < k) return;
    counts[q] = k;
    if (list[k - 1].measure == 0) last_key[q] = list[k - 1].key;
  }
};

// All threads on one segment, whose keys are packed once. If its queries are its keys, a tile serves both its rows and
// its columns, which halves the products.
void search_together(const SearchArgs& args, int64_t k, bool mirrored, int threads, Scratch& scratch) {
  const Segment& segment = *args.segments;
  const int64_t n = segment.queries, m = segment.keys;
  const int64_t height = mirrored ? kKeyBlock : std::min(kKeyBlock, round_up(ceil_div(n, threads), kPanel));
  const int64_t blocks = ceil_div(n, height);
  const Board board(args.keys.x.width, k, n, m, scratch);
  std::vector<Searcher> searchers;
  for (int i = 0; i < threads; ++i) {
    searchers.push_back(Searcher(args, board, scratch));
    searchers[i].take_queries(segment, 0, n);
    searchers[i].take_keys(segment);
  }
#pragma omp parallel num_threads(threads)
  {
    Searcher& own = searchers[thread_id()];
#pragma omp for schedule(dynamic) nowait
    for (int64_t c = 0; c < m; c += kKeyBlock) own.pack_keys(c, std::min(m, c + kKeyBlock));
#pragma omp for schedule(dynamic)
    for (int64_t q = 0; q < n; q += height) {
      own.pack_queries(q, std::min(n, q + height));
      own.clear(q, std::min(n, q + height));
    }
#pragma omp single
    own.drop_copies(m);
    // Blocks i and j meet in round (i + j) % blocks, so no two threads of a round share a query.
    for (int64_t round = 0; mirrored && round < blocks && !*args.out_of_range; ++round) {
#pragma omp for schedule(dynamic)
      for (int64_t i = 0; i < blocks; ++i) {
        const int64_t q = i * height, c = (round + blocks - i) % blocks * height, size = std::min(height, m - c);
        if (q < c) own.scan<true>(q, q + height, c, size);
        if (q == c) own.scan<false>(q, q + size, c, size);
      }
    }
#pragma omp for schedule(dynamic)
    for (int64_t q = 0; q < n; q += height) {
      if (*args.out_of_range) continue;
      const int64_t end = std::min(n, q + height);
      for (int64_t c = 0; !mirrored && c < m; c += kKeyBlock) own.scan<false>(q, end, c, std::min(kKeyBlock, m - c));
      own.finish(segment, 0, q, end);
    }
  }
}

void search(const SearchArgs& args) {
  const Segment *const segments = args.segments, *const end = segments + args.segment_count;
  int64_t queries = 0, tallest = 0, k = 0;
  double work = 0;
  for (const Segment* s = segments; s != end; ++s) {
    if (s == segments || s->query_start != s[-1].query_start) queries += s->queries;
    tallest = std::max(tallest, s->queries), k = std::max(k, std::min(args.k, s->keys));
    work += double(s->queries + 64) * (s->keys + 64) * (args.keys.x.width + 32);
  }
  if (!queries || !k) return;
  const int threads = threads_for(work, 2e6, args.threads);
  Scratch scratch;
  if (args.segment_count == 1) {
    const bool mirrored = args.same_rows && queries == segments->keys &&
                          args.query_order + segments->query_start == args.key_order + segments->key_start;
    if (mirrored || (threads > 1 && queries < 1024 * threads))
      return search_together(args, k, mirrored, threads, scratch);
  }

  // Each task packs all of its keys anew, so tasks are as tall as a fair share, and 8 MiB of lists, allow.
  const int shares = threads * (queries == tallest ? 1 : 4);  // One class's tasks all take equally long.
  const int64_t most = std::max<int64_t>(1, (8 << 20) / (Board::room_for(k) * sizeof(Waiting)));
  const int64_t fair = std::clamp<int64_t>(ceil_div(queries, shares), 256, 2048);
  const int64_t height = round_up(std::min({tallest, most, fair}), kPanel);
  struct Task {
    const Segment *begin, *end;
    int64_t first, count;
  };
  std::vector<Task> tasks;
  for (const Segment *begin = segments, *next = segments; begin != end; begin = next) {
    while (next != end && next->query_start == begin->query_start) ++next;
    const int64_t step = round_up(ceil_div(begin->queries, ceil_div(begin->queries, height)), kPanel);
    for (int64_t first = 0; first < begin->queries; first += step)
      tasks.push_back({begin, next, first, std::min(step, begin->queries - first)});
  }
  std::vector<Searcher> searchers;
  for (int i = 0; i < threads_for(tasks.size(), 1, threads); ++i)
    searchers.push_back(Searcher(args, Board(args.keys.x.width, k, height, kKeyBlock, scratch), scratch));
#pragma omp parallel for schedule(dynamic) num_threads(searchers.size())
  for (size_t i = 0; i < tasks.size(); ++i)
    searchers[thread_id()].run(tasks[i].begin, tasks[i].end, tasks[i].first, tasks[i].count);
}

}  // namespace
}  // namespace fastdg
