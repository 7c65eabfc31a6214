#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ferry {

struct GpuInfo {
  std::string name;
  std::string uuid;
  int major = 0;
  int minor = 0;
  int sms = 0;
  std::int64_t memory_bytes = 0;
  std::string problem;           // why Ferry cannot use the card; empty if it can
  std::vector<int> unreachable;  // other cards whose memory this one cannot map
};

struct CudaInfo {
  std::string architectures;  // those compiled in; empty for a build without CUDA
  std::string problem;        // why no card can be listed; empty if they can
  int driver_version = 0;
  int runtime_version = 0;
  std::vector<GpuInfo> gpus;
};

[[nodiscard]] const char* version();

// The instruction set that CPU exchanges use here: "avx512", "avx2" or "portable".
[[nodiscard]] const char* cpu_instruction_set();

// The most SMs that a rank may use: its share of a card's, and no more than FERRY_MAX_SMS.
[[nodiscard]] int most_sms(int card_sms, int ranks_on_card);

// Looks at the driver and the cards without making a CUDA context.
[[nodiscard]] CudaInfo cuda_info();

}  // namespace ferry
