#pragma once

#include "device/cuda/launch_config.h"
#include "protocol/row_format.h"

namespace ferry::gpu {

// How many times rows may be cut in half. A power of two of pieces spares the kernels their divisions.
struct ChunkShift {
  i32 least;
  i32 most;

  // From pieces that just fit a buffer, to the smallest that a row can be cut into.
  static ChunkShift to_fit(const RowFormat& format, i32 buffer_bytes, bool with_scales) {
    const i32 most = bits_for(ceil_div(format.hidden, kColumnStep));
    for (i32 least = 0;; ++least) {
      const Panel piece = format.halved(least).panel(0);
      const i32 bytes = with_scales ? piece.bytes() : piece.scale_offset();
      if (bytes <= buffer_bytes) return {least, most};
      if (least == most) require_shared_memory(bytes, buffer_bytes);
    }
  }

  // As many as leave each warp one piece.
  [[nodiscard]] FERRY_HD i32 for_warps(i32 rows, i32 warps) const {
    const i32 bits = max(0, bits_for(warps) - bits_for(rows));
    return max(least, min(most, (i64{rows} << bits) > warps ? bits - 1 : bits));
  }
};

}  // namespace ferry::gpu
