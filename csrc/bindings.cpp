// fastdg._C. It takes raw addresses from Python code that has checked them, so it links to no part of torch and one
// build serves every version of it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "augment.cuh"
#include "cpu/passes.h"
#include "cpu/runtime.h"
#include "cpu/trees.h"

namespace nb = nanobind;
using namespace fastdg;
using namespace nb::literals;

namespace {

using Address = uintptr_t;
using RowsTuple = std::tuple<Address, int, int64_t, int64_t, int64_t, int64_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Rows rows(const RowsTuple& x) {
  const auto [data, dtype, count, width, row_stride, column_stride] = x;
  return {at<void>(data), Dtype(dtype), count, width, row_stride, column_stride};
}

std::vector<int> vector_widths() {
#if defined(FASTDG_X86) && defined(FASTDG_EMULATE)
  return {4, 8, 16};
#elif defined(FASTDG_X86)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {4};
  const bool wide =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? std::vector{4, 8, 16} : std::vector{4, 8};
#else
  return {4};
#endif
}

const Passes* passes = &passes4;

void use_vector_width(int lanes) {
  const std::vector<int> widths = vector_widths();
  if (!std::count(widths.begin(), widths.end(), lanes)) throw std::invalid_argument("this processor lacks that width");
#ifdef FASTDG_X86
  passes = lanes == 16 ? &passes16 : lanes == 8 ? &passes8 : &passes4;
#endif
}

constexpr int kHost = -1,
              kHostAsGpu = -2;  // In place of a device. The second runs the GPU's threads in turn, for tests.

void mix_on_host(const MixArgs& args, bool as_gpu, int threads) {
  for (int64_t i = 0; i < args.rows; ++i)
    if (!args.in_range(i)) throw std::out_of_range("an index is out of range");
  if (!args.rows || !args.width) return;
  if (!as_gpu) return passes->mix(args, threads);
  with_types(args, [&](auto in, auto out) {
    using Pieces = MixPieces<decltype(in), decltype(out)>;
    for (int64_t i = 0; i < args.rows; ++i)
      for (int64_t piece = 0; piece < Pieces::in_a_row(args); ++piece)
        for (int thread = 0; thread < Pieces::kThreads; ++thread) Pieces::work(args, i, piece, thread);
  });
}

void augment_on_host(const AugmentArgs& args, bool as_gpu, int threads) {
  for (int64_t i = 0; i < args.rows; ++i)
    if (!args.in_range(i)) throw std::out_of_range("an index is out of range");
  if (!args.rows) return;
  if (!as_gpu) return passes->augment(args, threads);
  with_out_type(args, [&](auto out) {
    using Pieces = AugmentPieces;
    for (int64_t i = 0; i < args.rows; ++i)
      for (int piece = 0; piece < Pieces::in_an_image(args); ++piece) {
        Pieces::Shared shared;
        for (int thread = 0; thread < Pieces::kThreads; ++thread) Pieces::find_terms(args, i, thread, shared);
        for (int thread = 0; thread < Pieces::kThreads; ++thread) Pieces::add_terms(thread, shared);
        for (int thread = 0; thread < Pieces::kThreads; ++thread)
          Pieces::write<decltype(out)>(args, i, piece, thread, shared);
      }
  });
}

}  // namespace

#ifndef FASTDG_CUDA
void fastdg::augment_on_gpu(const AugmentArgs&, int device, void*) { throw std::runtime_error(why_not_gpu(device)); }
void fastdg::mix_on_gpu(const MixArgs&, int device, void*) { throw std::runtime_error(why_not_gpu(device)); }
const char* fastdg::why_not_gpu(int) { return "fastdg was built without CUDA; reinstall it with nvcc on the PATH"; }
#endif

NB_MODULE(_C, m) {
  use_vector_width(vector_widths().back());
  m.def("vector_widths", vector_widths);
  m.def("use_vector_width", use_vector_width);
  m.def("prefer_huge_pages", [](Address memory, size_t bytes) { prefer_huge_pages(at<void>(memory), bytes); });

  m.def("infonce", [](RowsTuple x, Address labels, Address domains, Address mask, bool matched, int64_t width,
                      int64_t own, double tau, bool mean, Address loss, Address grad, Address stats, Address totals,
                      std::optional<std::function<void()>> exchange, int threads, bool supcon, Address tau_slope) {
    const InfoNCEArgs args{rows(x),
                           at<int64_t>(labels),
                           at<int64_t>(domains),
                           at<bool>(mask),
                           matched,
                           width,
                           own,
                           tau,
                           mean,
                           at<float>(loss),
                           at<float>(grad),
                           at<float>(stats),
                           at<double>(totals),
                           exchange.value_or(nullptr),
                           threads,
                           supcon,
                           at<float>(tau_slope)};
    nb::gil_scoped_release released;
    passes->infonce(args);
  });

  m.def(
      "mmd",
      [](RowsTuple x, Address ids, Address mask, int64_t domains, std::vector<float> gammas, bool relative,
         bool unbiased, Address loss, Address grad, int threads) {
        passes->mmd({rows(x), at<int64_t>(ids), at<bool>(mask), domains, gammas.data(), int(gammas.size()), relative,
                     unbiased, at<float>(loss), at<float>(grad), threads});
      },
      WithoutGil());

  m.def("coral", [](RowsTuple x, Address ids, int64_t domains, bool gram, double weight, double mean_weight,
                    Address loss, Address grad, Address counts, Address means, Address shared,
                    std::optional<std::function<void()>> exchange, int threads) {
    const CoralArgs args{rows(x),
                         at<int64_t>(ids),
                         domains,
                         gram,
                         weight,
                         mean_weight,
                         at<float>(loss),
                         at<float>(grad),
                         at<int32_t>(counts),
                         at<double>(means),
                         at<float>(shared),
                         exchange.value_or(nullptr),
                         threads};
    nb::gil_scoped_release released;
    passes->coral(args);
  });

  m.def(
      "distance",
      [](RowsTuple x, Address mask, int64_t entries, int metric, Address loss, Address grad, int threads) {
        passes->distance({rows(x), at<bool>(mask), entries, DistanceArgs::Metric(metric), at<float>(loss),
                          at<float>(grad), threads});
      },
      WithoutGil());

  m.def(
      "search",
      [](RowsTuple queries, Address query_scales, RowsTuple keys, Address scales, Address extra, Address query_order,
         Address key_order, Address segments, int64_t count, int64_t columns, int64_t k, Address places,
         Address measures, int dropped_bits, double gain, int threads) {
        const Points q{rows(queries), at<double>(query_scales), nullptr};
        const Points c{rows(keys), at<double>(scales), at<double>(extra)};
        std::atomic<bool> out_of_range = false;
        passes->search({q, c, queries == keys && query_scales == scales, at<int64_t>(query_order),
                        at<int64_t>(key_order), at<Segment>(segments), count, columns, k, at<int64_t>(places),
                        at<double>(measures), dropped_bits, gain, &out_of_range, threads});
        return !out_of_range;
      },
      WithoutGil());

  m.def(
      "trees",
      [](Address columns, Address thresholds, Address leaves, std::array<int64_t, 3> shape, Address x, int64_t count,
         int64_t width, Address sums, int threads) {
        walk({at<int32_t>(columns), at<float>(thresholds), at<float>(leaves), shape[0], shape[1], shape[2]},
             at<float>(x), count, width, at<float>(sums), threads);
      },
      WithoutGil());

  m.def(
      "mix",
      [](RowsTuple source, RowsTuple out, Address first, Address second, Address lam, int64_t lam_stride, Address scale,
         Address shift, int64_t channels, int64_t run, int device, Address stream, int threads) {
        const Rows x = rows(source), y = rows(out);
        // clang-format off
        const MixArgs args{x.data, x.dtype, x.count, x.row_stride, const_cast<void*>(y.data), y.dtype, y.count,
                           y.row_stride, y.width, at<int64_t>(first), at<int64_t>(second), at<float>(lam), lam_stride,
                           at<float>(scale), at<float>(shift), channels, run};
        // clang-format on
        device <= kHost ? mix_on_host(args, device == kHostAsGpu, threads) : mix_on_gpu(args, device, at<void>(stream));
      },
      WithoutGil());
  m.def(
      "augment",
      [](Address source, std::array<int64_t, 4> shape, std::array<int64_t, 4> strides, Address first, Address second,
         Address first_views, Address second_views, Address lam, std::array<float, 3> scale, std::array<float, 3> shift,
         Address out, int dtype, int64_t rows, int size, int device, Address stream, int threads) {
        // clang-format off
        const AugmentArgs args{at<uint8_t>(source), shape[0], strides[0], strides[1], strides[2], strides[3],
                               int(shape[1]), int(shape[2]), int(shape[3]), at<int64_t>(first), at<int64_t>(second),
                               at<View>(first_views), at<View>(second_views), at<float>(lam),
                               {scale[0], scale[1], scale[2]}, {shift[0], shift[1], shift[2]},
                               at<void>(out), Dtype(dtype), rows, size};
        // clang-format on
        if (device <= kHost) return augment_on_host(args, device == kHostAsGpu, threads);
        augment_on_gpu(args, device, at<void>(stream));
      },
      "source"_a, "shape"_a, "strides"_a, "first"_a, "second"_a, "first_views"_a, "second_views"_a, "lam"_a, "scale"_a,
      "shift"_a, "out"_a, "dtype"_a, "rows"_a, "size"_a, "device"_a, "stream"_a, "threads"_a, WithoutGil());
  m.def("why_not_gpu", [](int device) {
    const char* reason = why_not_gpu(device);
    return reason ? nb::object(nb::str(reason)) : nb::none();
  });
}
