#pragma once

#include <cstring>
#include <span>

#include "device/addend.h"
#include "device/cpu/formats.h"
#include "device/log_format.h"

// Rows in the log format. `row_math.cc` compiles these for each instruction set.
namespace ferry::cpu {

FERRY_HD u32 range_word(const u16* values) {
  u32 least = 0x7FFFU;
  u32 largest = 0;
  for (i32 i = 0; i < kLogGroup; ++i) {
    least = min<u32>(least, values[i] & 0x7FFFU);
    largest = max<u32>(largest, values[i] & 0x7FFFU);
  }
  return LogRange::word_of(least, largest);
}

FERRY_HD void encode_group(const u16* values, u32 word, u8* to) {
  const LogRange range(word);
  const float per_octave = range.steps_per_octave();
  u32 codes[kLogGroup];
  for (i32 i = 0; i < kLogGroup; ++i) codes[i] = range.encode(values[i], per_octave);
  std::memset(to + kLogGroup, 0, kLogGroup / 4);
  for (i32 i = 0; i < kLogGroup; ++i) {
    to[i] = static_cast<u8>(codes[i]);
    to[kLogGroup + i / 4] |= codes[i] >> 8 << (i % 4 * 2);
  }
}

FERRY_HD void encode_log_row(const std::byte* row, const RowFormat& format, std::byte* slot) {
  const auto* values = reinterpret_cast<const u16*>(row);
  auto* words = reinterpret_cast<u32*>(slot + format.whole().scale_offset());
  const i64 block_groups = log_block_of(format.hidden) / kLogGroup;
  for (i64 first = 0; first < format.scale_words; first += block_groups) {
    bool encodes = true;
    for (i64 group = first; group < first + block_groups; ++group) {
      words[group] = range_word(values + group * kLogGroup);
      encodes &= words[group] != 0;
    }
    for (i64 group = first; group < first + block_groups; ++group) {
      auto* to = reinterpret_cast<u8*>(slot + 2 * group * kLogGroup);
      if (encodes) {
        encode_group(values + group * kLogGroup, words[group], to);
      } else {
        words[group] = 0;
        std::memcpy(to, values + group * kLogGroup, sizeof(u16) * kLogGroup);
      }
    }
  }
}

FERRY_HD void add_log_group(const u8* from, u32 word, float weight, float* sums) {
  if (word == 0) {
    const auto* values = reinterpret_cast<const u16*>(from);
    for (i32 i = 0; i < kLogGroup; ++i) sums[i] = fmaf(BFloat16::widen(values[i]), weight, sums[i]);
    return;
  }
  const LogRange range(word);
  for (i32 i = 0; i < kLogGroup; ++i) {
    const u32 code = from[i] | ((from[kLogGroup + i / 4] >> (i % 4 * 2)) & 3U) << 8;
    sums[i] = fmaf(range.decode(code), weight, sums[i]);
  }
}

// Each addend is a whole slot.
FERRY_HD void sum_log_rows(std::span<const Addend> slots, const RowFormat& format, std::byte* out_row) {
  for (i64 group = 0; group < format.scale_words; ++group) {
    float sums[kLogGroup] = {};
    for (const Addend& slot : slots) {
      add_log_group(reinterpret_cast<const u8*>(slot.data + 2 * group * kLogGroup),
                    reinterpret_cast<const u32*>(slot.data + format.whole().scale_offset())[group],
                    slot.weight, &sums[0]);
    }
    u16* results = reinterpret_cast<u16*>(out_row) + group * kLogGroup;
    for (i32 i = 0; i < kLogGroup; ++i) results[i] = static_cast<u16>(BFloat16::narrow(sums[i]));
  }
}

}  // namespace ferry::cpu
