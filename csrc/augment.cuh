// The whole of a GPU thread's work in Augment, as code that the host can run, so that tests without a GPU go through it.
#pragma once

#include "augment_args.h"
#include "pixel.cuh"

namespace fastdg {
namespace {

// A block owns kPiece pixels in a row of one output image. First each thread finds one term of the contrast's mean,
// which every block of the image repeats; that spares a second launch. After a barrier they write the pixels.
struct AugmentPieces {
  static constexpr int kThreads = Picture::kGrid * Picture::kGrid, kPiece = 16 * kThreads, kSums = 16;

  struct Shared {
    float terms[2][kThreads], sums[2][kSums];
  };

  static FASTDG_SHARED int in_an_image(const AugmentArgs& args) { return (args.size * args.size + kPiece - 1) / kPiece; }

  static FASTDG_SHARED void find_terms(const AugmentArgs& args, int64_t i, int thread, Shared& shared) {
    shared.terms[0][thread] = Picture(args, i, false).share_of_mean(thread);
    shared.terms[1][thread] = args.is_mixed(i) ? Picture(args, i, true).share_of_mean(thread) : 0;
  }

  static FASTDG_SHARED void add_terms(int thread, Shared& shared) {
    if (thread >= 2 * kSums) return;
    float sum = 0;
    for (int term = thread % kSums; term < kThreads; term += kSums) sum += shared.terms[thread / kSums][term];
    shared.sums[thread / kSums][thread % kSums] = sum;
  }

  template <class Out>
  static FASTDG_SHARED void write(const AugmentArgs& args, int64_t i, int piece, int thread, const Shared& shared) {
    const bool mixed = args.is_mixed(i);
    Picture first(args, i, false), second(args, i, mixed);
    for (int k = 0; k < kSums; ++k) first.mean += shared.sums[0][k], second.mean += shared.sums[1][k];
    const float lam = mixed ? args.lam[i] : 1;
    const int pixels = args.size * args.size, end = pixels - piece * kPiece < kPiece ? pixels : (piece + 1) * kPiece;
    Out* const image = static_cast<Out*>(args.out) + i * pixels * args.channels;
    for (int at = piece * kPiece + thread; at < end; at += kThreads) {
      const int y = at / args.size, x = at - y * args.size;
      Colour<float> colour = first.pixel(y, x);
      if (mixed) {
        const Colour<float> other = second.pixel(y, x);
        colour = {between(other.red, colour.red, lam), between(other.green, colour.green, lam),
                  between(other.blue, colour.blue, lam)};
      }
      Out* const out = image + at * args.channels;
      out[0] = colour.red * args.scale[0] + args.shift[0];
      if (args.channels == 1) continue;
      out[1] = colour.green * args.scale[1] + args.shift[1];
      out[2] = colour.blue * args.scale[2] + args.shift[2];
    }
  }
};

}  // namespace
}  // namespace fastdg
