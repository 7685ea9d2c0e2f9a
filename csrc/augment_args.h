// Augment's arguments. fastdg/augmenting/views.py gives the meaning of a view.
#pragma once

#include "common.h"

namespace fastdg {

struct View {
  float top, left, height, width, flip, brightness, contrast, saturation, hue, order, grey;
};

struct AugmentArgs {
  const uint8_t* source;
  int64_t images, image_stride, channel_stride, row_stride, column_stride;
  int channels, height, width;
  const int64_t *first, *second;  // [rows] each; `second` is null if no row is mixed.
  const View *first_views, *second_views;
  const float* lam;
  float scale[3], shift[3];
  void* out;  // [rows, size, size, channels]
  Dtype out_dtype;
  int64_t rows;
  int size;

  FASTDG_SHARED bool is_mixed(int64_t i) const { return second && second[i] >= 0; }
  FASTDG_SHARED bool in_range(int64_t i) const {
    return first[i] >= 0 && first[i] < images && (!second || (second[i] >= -1 && second[i] < images));
  }
};

// In cuda/augment.cu. It throws if the launch fails.
void augment_on_gpu(const AugmentArgs& args, int device, void* stream);

}  // namespace fastdg
