// The arithmetic of one augmented pixel, in levels from 0 to 255. `T` is a float for a GPU's thread and a vector of
// them for the CPU pass, which compiles this for each instruction set, so it includes no library header.
#pragma once

namespace fastdg {
namespace {

FASTDG_SHARED float min(float a, float b) { return a < b ? a : b; }
FASTDG_SHARED float max(float a, float b) { return a > b ? a : b; }

template <class T>
FASTDG_SHARED T within(T x, float low, float high) {  // NaN gives `low`.
  return min(max(x, T{} + low), T{} + high);
}

template <class T, class Weight>
FASTDG_SHARED T between(T a, T b, Weight weight) {
  return a + (b - a) * weight;
}

// The two source rows, or columns, that an output one lies between.
struct Tap {
  int near, far;
  float weight;  // Of `far`.

  // Whatever a view holds, it stays inside the image.
  FASTDG_SHARED Tap(int at, int size, float start, float length, int limit) {
    const float inside = min(max((at + 0.5f) * (length / size) - 0.5f, 0.f), length - 1);
    const float place = within(start + inside, 0, limit - 1);
    near = int(place), far = near + 1 < limit ? near + 1 : near, weight = place - near;
  }
};

template <class T>
struct Colour {
  T red, green, blue;

  FASTDG_SHARED T grey() const { return 0.299f * red + 0.587f * green + 0.114f * blue; }

  FASTDG_SHARED void stretch_from(T origin, float factor) {
    red = within(between(origin, red, factor), 0, 255);
    green = within(between(origin, green, factor), 0, 255);
    blue = within(between(origin, blue, factor), 0, 255);
  }

  // By up to half of the colour wheel either way. The brightest and the darkest level stay as they are.
  FASTDG_SHARED void turn_hue(float turn) {
    const T high = max(red, max(green, blue)), low = min(red, min(green, blue)), range = high - low;
    const T rise = high == red ? green - blue : high == green ? blue - red : red - green;
    const T start = high == red ? T{} : high == green ? T{} + 2 : T{} + 4;
    T hue = start + rise / max(range, T{} + 1e-6f) + 6 * turn;  // In sixths.
    hue = hue < 0 ? hue + 6 : hue >= 6 ? hue - 6 : hue;
    red = low + range * within(max(hue - 4, 2 - hue), 0, 1);
    green = low + range * within(min(hue, 4 - hue), 0, 1);
    blue = low + range * within(min(hue - 2, 6 - hue), 0, 1);
  }
};

// One image under one view.
struct Picture {
  enum Change { kBrightness, kContrast, kSaturation, kHue };
  static constexpr int kGrid = 16;  // Contrast is about the mean grey of kGrid x kGrid evenly spread output pixels.

  const AugmentArgs& args;
  const uint8_t* image;
  const View view;
  float mean = 0;

  FASTDG_SHARED Picture(const AugmentArgs& args, int64_t i, bool second)
      : args(args),
        image(args.source + (second ? args.second : args.first)[i] * args.image_stride),
        view((second ? args.second_views : args.first_views)[i]) {}

  FASTDG_SHARED Tap row(int y) const { return {y, args.size, view.top, view.height, args.height}; }
  FASTDG_SHARED Tap column(int x) const {
    return {view.flip ? args.size - 1 - x : x, args.size, view.left, view.width, args.width};
  }
  FASTDG_SHARED const uint8_t* channel(int c) const { return args.channels == 1 ? image : image + c * args.channel_stride; }
  FASTDG_SHARED Change change(int turn) const { return Change(int(within(view.order, 0, 255)) >> 2 * turn & 3); }

  FASTDG_SHARED bool leaves_alone(Change change) const {
    if (change == kHue) return view.hue == 0 || args.channels == 1;
    if (change == kSaturation) return view.saturation == 1 || args.channels == 1;
    return (change == kBrightness ? view.brightness : view.contrast) == 1;
  }

  template <class T>
  FASTDG_SHARED void apply(Change change, Colour<T>& colour) const {
    if (change == kBrightness) colour.stretch_from(T{}, view.brightness);
    if (change == kContrast) colour.stretch_from(T{} + mean, view.contrast);
    if (change == kSaturation) colour.stretch_from(colour.grey(), view.saturation);
    if (change == kHue) colour.turn_hue(view.hue);
  }

  FASTDG_SHARED Colour<float> resampled(int y, int x) const {
    const Tap down = row(y), across = column(x);
    const int64_t upper = down.near * args.row_stride, lower = down.far * args.row_stride;
    const int64_t left = across.near * args.column_stride, right = across.far * args.column_stride;
    float levels[3];
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      const uint8_t* from = channel(c);
      levels[c] = between(between<float>(from[upper + left], from[lower + left], down.weight),
                          between<float>(from[upper + right], from[lower + right], down.weight), across.weight);
    }
    return {levels[0], levels[1], levels[2]};
  }

  // One of the kGrid x kGrid terms of `mean`.
  FASTDG_SHARED float share_of_mean(int point) const {
    if (leaves_alone(kContrast)) return 0;
    const auto spread = [&](int at) { return (2 * at + 1) * args.size / (2 * kGrid); };
    Colour<float> colour = resampled(spread(point / kGrid), spread(point % kGrid));
    for (int turn = 0; turn < 4 && change(turn) != kContrast; ++turn)
      if (!leaves_alone(change(turn))) apply(change(turn), colour);
    return colour.grey() / (kGrid * kGrid);
  }

  FASTDG_SHARED Colour<float> pixel(int y, int x) const {
    Colour<float> colour = resampled(y, x);
    for (int turn = 0; turn < 4; ++turn)
      if (!leaves_alone(change(turn))) apply(change(turn), colour);
    if (view.grey) colour.red = colour.green = colour.blue = colour.grey();
    return colour;
  }
};

// Calls `visit(Out{})` with the output's element type.
template <class Visit>
void with_out_type(const AugmentArgs& args, Visit visit) {
  if (args.out_dtype == Dtype::Float16) return visit(Half{});
  if (args.out_dtype == Dtype::BFloat16) return visit(BFloat16{});
  if (args.out_dtype == Dtype::UInt8) return visit(Byte{});
  return visit(float{});
}

}  // namespace
}  // namespace fastdg
