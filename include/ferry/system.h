#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Describes the build and the machine, as `ferry doctor` does.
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
  std::string pci_address;       // as Linux writes it: "0000:1b:00.0"
};

struct CudaInfo {
  std::string architectures;  // those compiled in; empty for a build without CUDA
  std::string problem;        // why no card can be listed; empty if they can
  int driver_version = 0;
  int runtime_version = 0;
  std::vector<GpuInfo> gpus;
  int link_model_nanoseconds = 0;  // the round trip that a build for benchmarks adds between ranks
};

struct UcxInfo {
  std::string version;
  std::string path;
  std::string problem;            // why UCX cannot be used; empty if it can
  std::string verbs_problem;      // why it cannot use RDMA ports; empty if it can
  std::string gpudirect_problem;  // why this version is not asked for GPUDirect; empty if it is
};

// What a rank of this host would send its rows to other nodes through.
struct NicInfo {
  std::string name;  // as UCX knows it
  std::string reason;
  bool is_rdma = false;
  std::string problem;  // why this process could not use it; empty if nothing shows that
};

[[nodiscard]] const char* version();

// The instruction set that CPU exchanges use here: "avx512", "avx2" or "portable".
[[nodiscard]] const char* cpu_instruction_set();

// The most SMs that a rank may use: its share of a card's, and no more than FERRY_MAX_SMS.
[[nodiscard]] int most_sms(int card_sms, int ranks_on_gpu);

// How many cores a rank keeps busy across nodes: one each for the caller, the progress thread and a GPU's
// proxy.
[[nodiscard]] constexpr int cores_across_nodes(bool on_gpu) { return on_gpu ? 3 : 2; }

// Looks at the driver and the cards without making a CUDA context.
[[nodiscard]] CudaInfo cuda_info();

// Loads UCX, as the first exchange that spans nodes does.
[[nodiscard]] UcxInfo ucx_info();

// Opens /dev/null as each standard stream that is closed. Otherwise a warning would be written to whichever
// file took that descriptor. Ferry calls this before it, UCX or CUDA opens anything.
void reserve_standard_streams();

// Where to find a libucp.so.0 besides the system's, with colons between several. For RDMA these are tried
// last, in this order. For TCP they are tried first, in reverse order.
void set_spare_ucx(const std::string& path);
[[nodiscard]] std::string spare_ucx();

// The NIC that local rank `place` would use, given the GPU of that number if there is one. For TCP it names
// no interface, because that depends on the peers.
[[nodiscard]] NicInfo nic_for(int place);

}  // namespace ferry
