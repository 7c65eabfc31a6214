#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <vector>

#include "device/cpu/lines.h"
#include "device/cpu/row_math.h"
#include "device/cpu/staging.h"

namespace ferry::cpu {
namespace {

// A row at any offset from a line, among bytes that must stay as they are.
struct alignas(kLineBytes) Lines : std::array<std::byte, 2048> {
  static Lines random(unsigned seed) {
    Lines lines{};
    std::ranges::generate(
        lines, [random = std::mt19937(seed)]() mutable { return static_cast<std::byte>(random()); });
    return lines;
  }

  std::byte* row(i32 offset) { return data() + kLineBytes + offset; }
};

constexpr std::array kRowBytes = {0, 4, 60, 64, 124, 128, 132, 192, 316, 320, 324, 640, 1348};

void for_each_writer_and_row(FunctionRef<void(const RowWriter&, i32 offset, i32 bytes)> check) {
  for (const RowMath& math : RowMath::runnable_here()) {
    for (const RowWriter* writer : {&math.cached, &math.non_temporal}) {
      for (const i32 offset : {0, 4, 16, 32, 60}) {
        for (const i32 bytes : kRowBytes) {
          SCOPED_TRACE(testing::Message()
                       << math.instruction_set << (writer == &math.cached ? " cached, " : " streamed, ")
                       << bytes << " bytes at " << offset);
          check(*writer, offset, bytes);
        }
      }
    }
  }
}

TEST(RowWriter, CopiesToPlacesOfAnyAlignmentAndNowhereElse) {
  Lines in = Lines::random(0);
  const Lines around = Lines::random(1);
  for_each_writer_and_row([&](const RowWriter& writer, i32 offset, i32 bytes) {
    const std::array offsets = {offset, 63 - offset, 7};
    std::array got = {around, around, around};
    const std::array outs = {got[0].row(offsets[0]), got[1].row(offsets[1])};
    writer.copy(outs, got[2].row(offsets[2]), in.row(3), bytes + 1);
    for (std::size_t place = 0; place < got.size(); ++place) {
      Lines expected = around;
      std::memcpy(expected.row(offsets[place]), in.row(3), bytes + 1);
      EXPECT_TRUE(got[place] == expected) << "place " << place;
    }
  });
}

// A single column takes none of the paths for lines. The Python tests hold those bits to the reference's.
TEST(RowWriter, SumsAsColumnByColumnEvenIntoAnAddend) {
  const Lines first = Lines::random(0);
  Lines second = Lines::random(1);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    const i32 size = dtype == DType::kFloat32 ? 4 : 2;
    for_each_writer_and_row([&](const RowWriter& writer, i32 offset, i32 bytes) {
      const auto sum = [&](const RowWriter& by, Lines& out, i32 at, i32 columns) {
        const std::array<Addend, 2> addends{
            {{out.row(offset + at), size, 1.0F}, {second.row(8 + at), size, 0.3F}}};
        by.sum(dtype, addends, columns, out.row(offset + at));
      };
      Lines got = first;
      Lines expected = first;
      sum(writer, got, 0, bytes / size);
      for (i32 at = 0; at < bytes; at += size) sum(RowMath::runnable_here().back().cached, expected, at, 1);
      EXPECT_TRUE(got == expected);
      EXPECT_EQ(got == first, bytes == 0);
    });
  }
}

// Runs one trial and the writes up to the next on a clock of its own, and counts those that were streamed.
i32 non_temporal_writes(Staging& staging, bool warm, FunctionRef<i64(i32 turn, bool non_temporal)> cost) {
  i64 clock = 0;
  i32 count = 0;
  for (i32 turn = 0; turn < Staging::kTurns; ++turn) {
    const auto write = [&](bool non_temporal) {
      clock += cost(turn, non_temporal);
      count += non_temporal ? 1 : 0;
    };
    staging.stage(warm, write, [&] { return clock; });
  }
  return count;
}

TEST(Staging, FollowsRanksThatMoveApartAndTogether) {
  const auto apart = [](i32 /*turn*/, bool non_temporal) { return i64{non_temporal ? 2 : 9}; };
  const auto together = [](i32 /*turn*/, bool non_temporal) { return i64{non_temporal ? 2 : 3}; };
  Staging staging;
  EXPECT_EQ(non_temporal_writes(staging, false, apart), 0);
  EXPECT_EQ(non_temporal_writes(staging, true, apart), Staging::kTurns - Staging::kPairs);
  EXPECT_EQ(non_temporal_writes(staging, false, together), Staging::kTurns);
  EXPECT_EQ(non_temporal_writes(staging, true, together), Staging::kPairs);
}

TEST(Staging, IsNotMisledByOneInterruptedWrite) {
  Staging staging;
  const auto cost = [](i32 turn, bool /*non_temporal*/) { return i64{turn == 2 ? 1000000 : 2}; };
  EXPECT_EQ(non_temporal_writes(staging, true, cost), Staging::kPairs);
}

}  // namespace
}  // namespace ferry::cpu
