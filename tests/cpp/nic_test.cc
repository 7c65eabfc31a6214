// The choice of a NIC, on made-up sysfs trees of real kinds of host.

#include "transport/net/nic.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "core/name_filter.h"
#include "ferry/error.h"

namespace ferry {
namespace {

namespace fs = std::filesystem;

// Eight GPUs on two NUMA nodes, each GPU behind a PCIe switch of its own.
class MadeUpHost {
 public:
  static constexpr int kGpus = 8;

  struct Port {
    std::string link_layer = "InfiniBand";
    int gbps = 400;
    std::string driver = "mlx5_core";
    std::string vpd;
    std::string state = "4: ACTIVE";
  };

  explicit MadeUpHost(const std::string& name)
      : sysfs_(fs::path(testing::TempDir()) / str_cat("ferry-sysfs-", ::getpid(), "-", name)) {
    for (int gpu = 0; gpu < kGpus; ++gpu)
      plug_in(sysfs_ / "bus/pci/devices" / str_cat(gpu), str_cat(switch_of(gpu), "/gpu"), gpu / 4);
  }
  MadeUpHost(const MadeUpHost&) = delete;
  MadeUpHost& operator=(const MadeUpHost&) = delete;
  ~MadeUpHost() {
    std::error_code error;
    remove_all(sysfs_, error);
  }

  void add_beside(int gpu, const std::string& name, const Port& port) const {
    add(name, str_cat(switch_of(gpu), "/", name), gpu / 4, port);
  }

  void add_on_root(int numa_node, const std::string& name, const Port& port) const {
    add(name, str_cat("pci0000:f", numa_node, "/", name), numa_node, port);
  }

  [[nodiscard]] std::vector<Nic> candidates(int place, bool on_gpu = true) const {
    return nic_candidates(place, rdma_ports(sysfs_), Locality::of_rank(on_gpu ? str_cat(place) : "", sysfs_));
  }

  // What its eight ranks would try first, in a group of such hosts.
  [[nodiscard]] std::string choices(bool on_gpu = true) const {
    std::map<int, LinkOffer> offers;
    for (int rank = 0; rank < kGpus; ++rank) offers[rank] = link_offer(candidates(rank, on_gpu));
    const std::string layer = common_link_layers(offers).front();
    std::vector<std::string> names;
    for (int rank = 0; rank < kGpus; ++rank) {
      const std::vector<Nic> nics = candidates(rank, on_gpu);
      const std::string name = std::ranges::find(nics, layer, &Nic::link_layer)->name;
      names.push_back(name.empty() ? "TCP" : name.ends_with(":1") ? name.substr(0, name.size() - 2) : name);
    }
    return joined(names, " ");
  }

 private:
  static std::string switch_of(int gpu) { return str_cat("pci0000:", gpu, "0/root-port/switch"); }

  void plug_in(const fs::path& link, const std::string& path, int numa_node) const {
    create_directories(sysfs_ / "devices" / path);
    std::ofstream(sysfs_ / "devices" / path / "numa_node") << numa_node;
    create_directories(link.parent_path());
    create_directory_symlink(sysfs_ / "devices" / path, link);
  }

  void add(const std::string& name, const std::string& path, int numa_node, const Port& port) const {
    const fs::path device = sysfs_ / "class/infiniband" / name;
    plug_in(device / "device", path, numa_node);
    create_directory_symlink(sysfs_ / "bus/pci/drivers" / port.driver, device / "device/driver");
    if (!port.vpd.empty()) std::ofstream(device / "device/vpd") << '\x82' << '\0' << port.vpd;
    create_directories(device / "ports/1");
    std::ofstream(device / "ports/1/state") << port.state << "\n";
    std::ofstream(device / "ports/1/link_layer") << port.link_layer << "\n";
    std::ofstream(device / "ports/1/rate") << port.gbps << " Gb/sec (4X NDR)\n";
  }

  fs::path sysfs_;
};

// NOLINTBEGIN(concurrency-mt-unsafe): the tests have one thread
class NicTest : public testing::Test {
 protected:
  NicTest() {
    forget_settings();
    for (int gpu = 0; const int number : {0, 3, 4, 5, 6, 9, 10, 11})
      dgx_h100.add_beside(gpu++, str_cat("mlx5_", number), {});
    dgx_h100.add_on_root(0, "mlx5_1", {.gbps = 200});
    dgx_h100.add_on_root(0, "mlx5_2", {.link_layer = "Ethernet", .gbps = 100});
    dgx_h100.add_on_root(1, "mlx5_7", {.gbps = 200});
    dgx_h100.add_on_root(1, "mlx5_8", {.link_layer = "Ethernet", .gbps = 100, .state = "1: DOWN"});
  }
  ~NicTest() override { forget_settings(); }

  static void forget_settings() {
    for (const char* name : {"FERRY_NIC", "UCX_NET_DEVICES", "NCCL_IB_HCA"}) ::unsetenv(name);
  }

  std::string choices_with(const char* variable, const char* value) {
    ::setenv(variable, value, 1);
    return dgx_h100.choices();
  }

  static constexpr const char* kComputePorts = "mlx5_0 mlx5_3 mlx5_4 mlx5_5 mlx5_6 mlx5_9 mlx5_10 mlx5_11";
  MadeUpHost dgx_h100{"dgx"};
};
// NOLINTEND(concurrency-mt-unsafe)

TEST_F(NicTest, EachGpuOfADgxH100TakesThePortOnItsSwitch) {
  EXPECT_EQ(dgx_h100.choices(), kComputePorts);
  EXPECT_EQ(dgx_h100.candidates(0)[0].gbps, 400);
}

TEST_F(NicTest, RanksOnCpusTakeTheFastestPortsInTurn) {
  EXPECT_EQ(dgx_h100.choices(false), "mlx5_0 mlx5_10 mlx5_11 mlx5_3 mlx5_4 mlx5_5 mlx5_6 mlx5_9");
}

TEST_F(NicTest, EveryOtherPortComesBeforeTcp) {
  std::vector<std::string> names;
  for (const Nic& nic : dgx_h100.candidates(1)) names.push_back(nic.name);
  EXPECT_EQ(joined(names, " "),
            "mlx5_3:1 mlx5_4:1 mlx5_5:1 mlx5_0:1 mlx5_1:1 mlx5_11:1 mlx5_6:1 mlx5_9:1 mlx5_10:1 mlx5_7:1 "
            "mlx5_2:1 ");
}

TEST_F(NicTest, AB200HostWithRoceTakesNeitherManagementNorStoragePorts) {
  for (const bool may_read_vpd : {true, false}) {
    const MadeUpHost host(str_cat("b200-", may_read_vpd));
    const MadeUpHost::Port management{.gbps = 100, .vpd = may_read_vpd ? "VA:SMDL=SW_MNG:MODL=C7010Z" : ""};
    for (int number = 0; number < 4; ++number) host.add_beside(3, str_cat("ibp3s0f", number), management);
    if (may_read_vpd) {
      EXPECT_EQ(host.choices(), "TCP TCP TCP TCP TCP TCP TCP TCP");
    }
    for (int node = 0; node < 2; ++node) host.add_on_root(node, str_cat("storage", node), {});
    for (int gpu = 0; gpu < 8; ++gpu) host.add_beside(gpu, str_cat("r", gpu), {.link_layer = "Ethernet"});
    EXPECT_EQ(host.choices(), "r0 r1 r2 r3 r4 r5 r6 r7");
    EXPECT_EQ(host.choices(false), "r0 r1 r2 r3 r4 r5 r6 r7");
  }
}

TEST_F(NicTest, AnEfaHostIsKnownByItsDriver) {
  const MadeUpHost host("efa");
  for (int number = 0; number < 32; ++number)
    host.add_beside(number / 4, str_cat("efa", 10 + number), {"Unknown", 100, "efa"});
  EXPECT_EQ(host.choices(), "efa10 efa15 efa20 efa25 efa26 efa31 efa36 efa41");
  EXPECT_EQ(host.candidates(0)[0].link_layer, kEfa);
}

TEST_F(NicTest, ABondThatShowsOneMembersRateBeatsPortsThatAreFasterOrAsNear) {
  const MadeUpHost host("bonded");
  for (int gpu = 0; gpu < 8; ++gpu) host.add_beside(gpu, str_cat("bond", gpu), {"Ethernet", 200});
  host.add_beside(0, "admin", {"Ethernet", 25});
  host.add_on_root(0, "storage", {"Ethernet", 400});
  EXPECT_EQ(host.choices(), "bond0 bond1 bond2 bond3 bond4 bond5 bond6 bond7");
}

TEST_F(NicTest, UcxNetDevicesIsAFilter) {
  EXPECT_EQ(choices_with("UCX_NET_DEVICES", "all"), kComputePorts);
  EXPECT_EQ(choices_with("UCX_NET_DEVICES",
                         "mlx5_11:1,mlx5_10:1,mlx5_9:1,mlx5_6:1,mlx5_5:1,mlx5_4:1,"
                         "mlx5_3:1,mlx5_0:1,eth0"),
            kComputePorts);
  EXPECT_EQ(choices_with("UCX_NET_DEVICES", "mlx5_1:1,mlx5_7:1"),
            "mlx5_1 mlx5_1 mlx5_1 mlx5_1 mlx5_7 mlx5_7 mlx5_7 mlx5_7");
  EXPECT_EQ(choices_with("UCX_NET_DEVICES", "^mlx5_1:1"), kComputePorts);
}

TEST_F(NicTest, AnInterfaceInUcxNetDevicesGetsAWarningAndOneInFerryNicDoesNot) {
  EXPECT_TRUE(choices_with("UCX_NET_DEVICES", "eth0").starts_with("eth0 "));
  EXPECT_TRUE(dgx_h100.candidates(0)[0].origin == Nic::Origin::kFallback);
  EXPECT_TRUE(MadeUpHost("bare").candidates(0)[0].origin == Nic::Origin::kNamed);
  EXPECT_TRUE(choices_with("FERRY_NIC", "eth1").starts_with("eth1 "));
  EXPECT_TRUE(dgx_h100.candidates(0)[0].origin == Nic::Origin::kNamed);
}

TEST_F(NicTest, FerryNicNamesOnePortForEachRankOrIsAFilter) {
  EXPECT_EQ(choices_with("FERRY_NIC", "mlx5_7:1, mlx5_1 ,"),
            "mlx5_7 mlx5_1 mlx5_7 mlx5_1 mlx5_7 mlx5_1 mlx5_7 mlx5_1");
  EXPECT_TRUE(dgx_h100.candidates(1)[0].is_rdma());
  dgx_h100.add_on_root(1, "mlx5_80", {});
  EXPECT_TRUE(choices_with("FERRY_NIC", "mlx5_8").starts_with("mlx5_8 "));
  EXPECT_EQ(dgx_h100.candidates(0)[0].reason, "FERRY_NIC names it, though it is down");
  EXPECT_EQ(choices_with("FERRY_NIC", "x:1,y:2"), "x y:2 x y:2 x y:2 x y:2");
  EXPECT_EQ(choices_with("FERRY_NIC", "mlx5"), kComputePorts);
  EXPECT_EQ(choices_with("FERRY_NIC", "^mlx5"), "TCP TCP TCP TCP TCP TCP TCP TCP");
}

TEST_F(NicTest, NcclIbHcaCountsWhereNothingElseIsSet) {
  EXPECT_EQ(choices_with("NCCL_IB_HCA", "=mlx5_0,mlx5_6"),
            "mlx5_0 mlx5_0 mlx5_0 mlx5_0 mlx5_6 mlx5_6 mlx5_6 mlx5_6");
  EXPECT_EQ(choices_with("UCX_NET_DEVICES", "^none:1"), kComputePorts);
}

TEST(NameFilter, ReadsListsAsNcclDoes) {
  const auto passed = [](const char* list) {
    std::string names;
    for (const char* name : {"mlx5_1:1", "mlx5_1:2", "mlx5_10:1", "eth0"})
      names += NameFilter(list).passes(name) ? "y" : "n";
    return names;
  };
  EXPECT_EQ(passed("mlx5_1"), "yyyn");
  EXPECT_EQ(passed("=mlx5_1"), "yynn");
  EXPECT_EQ(passed("=mlx5_1:2,eth0"), "nyny");
  EXPECT_EQ(passed("mlx5_1:1:3"), "ynyn");
  EXPECT_EQ(passed("^mlx"), "nnny");
  EXPECT_EQ(passed("^=mlx5_1,eth"), "nnyy");
}

TEST_F(NicTest, RanksAgreeOnALinkLayerThatAllHave) {
  const MadeUpHost roce("roce");
  roce.add_on_root(0, "mlx5_0", {.link_layer = "Ethernet"});
  std::map<int, LinkOffer> offers{{0, link_offer(dgx_h100.candidates(0))}, {1, {}}};
  EXPECT_EQ(joined(common_link_layers(offers), " "), "InfiniBand RoCE TCP");
  offers[8] = link_offer(roce.candidates(0));
  EXPECT_EQ(joined(common_link_layers(offers), " "), "RoCE TCP");
  EXPECT_EQ(difference_between(offers), "rank 0 has InfiniBand, RoCE or TCP, and rank 8 has RoCE or TCP");
  offers[0] = {{"InfiniBand", {}}};
  EXPECT_THROW(common_link_layers(offers), ResourceError);
}

}  // namespace
}  // namespace ferry
