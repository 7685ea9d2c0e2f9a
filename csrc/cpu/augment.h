// Augment on the CPU. A task is one output image, made a row at a time in buffers that stay in the first cache: two
// source rows are blended, resampled across, recoloured, and written once. Bound by arithmetic.
#pragma once

#include "cpu/simd.h"
#include "pixel.cuh"

namespace fastdg {
namespace {

// Makes the rows of one picture at a time, as three planes of floats.
class Painter {
  const AugmentArgs& args;
  const int64_t padded = round_up(args.size, kLanes);
  float *line, *weights;
  int32_t *offsets, *starts;  // An output's nearer column is its vector's start plus its own offset.
  int32_t* reaches;           // The largest offset in each vector.
  int begin = 0, count = 0;   // The source columns in use.

 public:
  float* planes[3];

  Painter(const AugmentArgs& args, Scratch& scratch) : args(args) {
    line = scratch.filled(args.width + 2 * kLanes + 1, 0.f);
    weights = scratch.take<float>(padded);
    offsets = scratch.take<int32_t>(padded), starts = scratch.take<int32_t>(padded / kLanes);
    reaches = scratch.take<int32_t>(padded / kLanes);
    for (float*& plane : planes) plane = scratch.take<float>(padded);
  }

  void prepare(Picture& picture) {
    if (!picture.leaves_alone(Picture::kContrast)) {
      float mean = 0;
      for (int point = 0; point < Picture::kGrid * Picture::kGrid; ++point) mean += picture.share_of_mean(point);
      picture.mean = mean;
    }
    for (int x = 0; x < padded; ++x) {
      const Tap tap = picture.column(std::min(x, args.size - 1));
      offsets[x] = tap.near, weights[x] = tap.weight;
    }
    begin = *std::min_element(offsets, offsets + padded);
    count = std::min(*std::max_element(offsets, offsets + padded) + 2, args.width) - begin;
    for (int x = 0; x < padded; x += kLanes) {
      const int start = *std::min_element(offsets + x, offsets + x + kLanes);
      for (int lane = x; lane < x + kLanes; ++lane) offsets[lane] -= start;
      starts[x / kLanes] = start - begin, reaches[x / kLanes] = *std::max_element(offsets + x, offsets + x + kLanes);
    }
  }

  void paint(const Picture& picture, int y) {
    const Tap down = picture.row(y);
    for (int c = 0; c < args.channels; ++c) {
      const uint8_t* from = picture.channel(c) + begin * args.column_stride;
      const uint8_t *upper = from + down.near * args.row_stride, *lower = from + down.far * args.row_stride;
      if (args.column_stride == 1)
        blend_rows(upper, lower, std::integral_constant<int, 1>{}, down.weight);
      else if (args.column_stride == 3)
        blend_rows(upper, lower, std::integral_constant<int, 3>{}, down.weight);
      else
        blend_rows(upper, lower, args.column_stride, down.weight);
      resample(planes[c]);
    }
    for (int c = args.channels; c < 3; ++c) std::copy_n(planes[0], padded, planes[c]);
    for (int turn = 0; turn < 4; ++turn) {
      const Picture::Change change = picture.change(turn);
      if (picture.leaves_alone(change)) continue;
      if (change == Picture::kBrightness) recolour<Picture::kBrightness>(picture);
      if (change == Picture::kContrast) recolour<Picture::kContrast>(picture);
      if (change == Picture::kSaturation) recolour<Picture::kSaturation>(picture);
      if (change == Picture::kHue) recolour<Picture::kHue>(picture);
    }
    if (picture.view.grey)
      for (int64_t x = 0; x < padded; x += kLanes) {
        const Floats grey = colour_at(x).grey();
        for (float* plane : planes) store(plane + x, grey);
      }
  }

  void mix_in(const Painter& other, float lam) {
    for (int c = 0; c < args.channels; ++c)
      for (int64_t x = 0; x < padded; x += kLanes)
        store(planes[c] + x, between(load(other.planes[c] + x), load(planes[c] + x), lam));
  }

  template <int channels, class Out>
  __attribute__((noinline)) void write(Out* __restrict out) const {
    const float* __restrict const from[3] = {planes[0], planes[1], planes[2]};
    const float scale[3] = {args.scale[0], args.scale[1], args.scale[2]};
    const float shift[3] = {args.shift[0], args.shift[1], args.shift[2]};
    for (int64_t x = 0, size = args.size; x < size; ++x)
      for (int c = 0; c < channels; ++c) out[channels * x + c] = from[c][x] * scale[c] + shift[c];
  }

 private:
  FASTDG_INLINE Colour<Floats> colour_at(int64_t x) const {
    return {load(planes[0] + x), load(planes[1] + x), load(planes[2] + x)};
  }

  template <class Stride>
  FASTDG_INLINE void blend_rows(const uint8_t* __restrict upper, const uint8_t* __restrict lower, Stride stride,
                                float weight) {
    float* __restrict const line = this->line;
    for (int64_t j = 0, end = count; j < end; ++j) line[j] = between<float>(upper[j * stride], lower[j * stride], weight);
  }

  // Past `count`, `line` holds older levels, which only ever get a weight of 0.
  void resample(float* out) const {
    const float *const line = this->line, *const weights = this->weights;
    const int32_t *const offsets = this->offsets, *const starts = this->starts;
    [[maybe_unused]] const int32_t* const reaches = this->reaches;
    for (int64_t vector = 0, x = 0, end = padded; x < end; ++vector, x += kLanes) {
      const float* const from = line + starts[vector];
      const Ints at = load(offsets + x);
      Floats near, far;
#ifndef __clang__  // It has no shuffle by a variable.
      if (reaches[vector] < kLanes) {
        near = __builtin_shuffle(load(from), at), far = __builtin_shuffle(load(from + 1), at);
      } else if (reaches[vector] < 2 * kLanes) {
        near = __builtin_shuffle(load(from), load(from + kLanes), at);
        far = __builtin_shuffle(load(from + 1), load(from + 1 + kLanes), at);
      } else
#endif
        for (int lane = 0; lane < kLanes; ++lane) near[lane] = from[at[lane]], far[lane] = from[at[lane] + 1];
      store(out + x, between(near, far, load(weights + x)));
    }
  }

  template <Picture::Change change>
  void recolour(const Picture picture) {
    float *const red = planes[0], *const green = planes[1], *const blue = planes[2];
    for (int64_t x = 0, end = padded; x < end; x += kLanes) {
      Colour<Floats> colour{load(red + x), load(green + x), load(blue + x)};
      picture.apply(change, colour);
      store(red + x, colour.red), store(green + x, colour.green), store(blue + x, colour.blue);
    }
  }
};

template <class Out>
void augment_one(const AugmentArgs& args, int64_t i, Painter& own, Painter& other) {
  const bool mixed = args.is_mixed(i);
  Picture first(args, i, false), second(args, i, mixed);
  own.prepare(first);
  if (mixed) other.prepare(second);
  for (int y = 0; y < args.size; ++y) {
    own.paint(first, y);
    if (mixed) other.paint(second, y), own.mix_in(other, args.lam[i]);
    Out* const out = static_cast<Out*>(args.out) + (i * args.size + y) * args.size * args.channels;
    args.channels == 1 ? own.write<1>(out) : own.write<3>(out);
  }
}

void augment(const AugmentArgs& args, int available) {
  const int threads = threads_for(args.rows, 1, available);
  Scratch scratch;
  std::vector<Painter> painters;
  for (int i = 0; i < 2 * threads; ++i) painters.emplace_back(args, scratch);
  void (*one)(const AugmentArgs&, int64_t, Painter&, Painter&);
  with_out_type(args, [&](auto out) { one = augment_one<decltype(out)>; });
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t i = 0; i < args.rows; ++i) one(args, i, painters[2 * thread_id()], painters[2 * thread_id() + 1]);
}

}  // namespace
}  // namespace fastdg
