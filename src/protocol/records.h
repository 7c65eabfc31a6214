#pragma once

#include "core/base.h"

// The flight recorder's entries. Times are in nanoseconds.
namespace ferry {

// Written by the calling thread, on the host's monotonic clock. A graph replay makes no call.
struct CallRecord {
  static constexpr int kKept = 256;

  u64 serial;  // from 1; written last
  i64 begin;
  i64 end;  // 0 while the call lasts
  char name[16];
  char error[16];  // the class of what it threw
  i32 tokens;
  i32 hidden;  // 0 for a call that moves no rows, and then the fields around it mean nothing
  u8 layout;
  u8 dtype;
  u8 hooked;
};

// Written by a step as it ends, on its device's clock.
struct alignas(16) StepRecord {
  static constexpr int kKept = 1024;

  u64 number;
  u8 kind;
  u8 phase;
  u8 outcome;
  alignas(16) u64 begin;
  u64 end;

  // A hooked step has one entry for its send, and one for the last of its other phases.
  FERRY_HD static u64 place_of(u64 number, bool sends) { return (2 * number + (sends ? 0 : 1)) % kKept; }
};

}  // namespace ferry
