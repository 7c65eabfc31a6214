#pragma once

#include <vector>

#include "core/base.h"
#include "core/text.h"
#include "ferry/error.h"

namespace ferry::gpu {

inline constexpr int kWarpLanes = 32;

// How long a line should stay in L2.
enum class L2Policy : i32 { kNormal, kEvictFirst, kEvictLast };

// What a launch may use.
struct LaunchConfig {
  void* stream = nullptr;
  i32 sms = 1;
  i32 decoding_sms = 1;  // more than `sms` only if the caller has set no budget
  i32 shared_bytes = 0;  // for one block
  bool has_dependent_launch = false;
  bool bulk = true;  // copy with the TMA engine, where there is one

  // The engine and dependent launch both come with the code for sm_90.
  [[nodiscard]] bool has_bulk_copy() const { return bulk && has_dependent_launch; }
};

// See `kKernel`.
inline std::vector<const void*>& all_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

// For every table and buffer of a launch. Throws `ResourceError`.
inline void require_shared_memory(i32 needed_bytes, i32 room) {
  if (needed_bytes <= room) return;
  throw ResourceError(str_cat("a kernel needs ", needed_bytes,
                              " bytes of shared memory where this GPU leaves it ", max(room, 0),
                              "; use a lower num_experts, or fewer ranks"));
}

}  // namespace ferry::gpu
