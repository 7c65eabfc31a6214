#pragma once

#include "comm/communicator.h"
#include "device/cuda/launch_config.h"

namespace ferry {

// Brings `bytes` of every rank's input to every rank's output, through a bank.
struct AllGatherStep {
  static constexpr i32 kPieceBytes = 16 << 10;  // each has a flag of its own

  DeviceComm comm;
  Header header;
  const std::byte* in = nullptr;
  Matrix out;  // a row for each rank
  i32 bytes = 0;

  [[nodiscard]] FERRY_HD i32 pieces() const { return ceil_div(bytes, kPieceBytes); }
  [[nodiscard]] FERRY_HD i32 bytes_in(i32 piece) const {
    return min(kPieceBytes, bytes - piece * kPieceBytes);
  }
};

// An all-gather on a communicator of its own. It is built outside the library, to show that the layers below
// the operations are enough for one.
class AllGather final : public Operation {
 public:
  // Collective. A larger input takes several steps.
  AllGather(const Group& group, const CommOptions& options, i32 step_bytes = 1 << 20);

  // Collective. `in` is uint8 [bytes], and `out` is [ranks, bytes]. A masked rank's row is 0, and a call that
  // fails leaves 0xFF.
  void run(const Tensor& in, const Tensor& out, const Launch& launch = {});

  [[nodiscard]] Communicator& communicator() { return communicator_; }

  Requirements requirements(int ranks) override;
  [[nodiscard]] Fields fields_of(const Signature& opaque) const override;

 private:
  i32 step_bytes_;
  Communicator communicator_;  // last, because creating it calls the methods above
};

namespace cpu {
void all_gather(Backend& backend, const AllGatherStep& step);
}  // namespace cpu

namespace gpu {
template <bool kForSeveralNodes>
void all_gather(const AllGatherStep& step, const LaunchConfig& config);
}  // namespace gpu

}  // namespace ferry
