// The CPU passes for vectors of FASTDG_LANES floats.
//
// The instruction set comes from a pragma after the library headers, not from a compiler flag. With a flag, the linker
// could keep the AVX-512 copy of some std:: template for everyone. Clang does not carry the pragma into the body of
// an OpenMP region, so vector code goes in a function or lambda that the region calls.
#include "cpu/passes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/runtime.h"

#ifdef FASTDG_X86
#include <immintrin.h>
#endif

#if FASTDG_LANES == 8 && !defined(FASTDG_EMULATE)
#define FASTDG_TARGET "avx2,fma"
#elif FASTDG_LANES == 16 && !defined(FASTDG_EMULATE)
#define FASTDG_TARGET "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl"
#endif

#define FASTDG_PRAGMA_(text) _Pragma(#text)
#define FASTDG_PRAGMA(text) FASTDG_PRAGMA_(text)
#if defined(FASTDG_TARGET) && defined(__clang__)
FASTDG_PRAGMA(clang attribute push(__attribute__((target(FASTDG_TARGET))), apply_to = function))
#elif defined(FASTDG_TARGET)
FASTDG_PRAGMA(GCC target(FASTDG_TARGET))
#endif

#include "cpu/augment.h"
#include "cpu/coral.h"
#include "cpu/match_distance.h"
#include "cpu/contrast.h"
#include "cpu/mix.h"
#include "cpu/mmd.h"
#include "cpu/search.h"

#if defined(FASTDG_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

const fastdg::Passes fastdg::FASTDG_PASSES = {infonce, coral, mmd, distance, search, mix, augment};
