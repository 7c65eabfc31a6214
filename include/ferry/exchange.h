#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ferry/extras.h"
#include "ferry/group.h"
#include "ferry/hook.h"
#include "ferry/limits.h"
#include "ferry/route.h"
#include "ferry/tensor.h"

namespace ferry {

// For each rank, the experts that it holds, in the order of their groups and counts. -1 is an empty seat. An
// expert with several seats has replicas, which take its tokens in proportion to their shares.
struct Seats {
  std::vector<std::vector<std::int32_t>> experts;
  std::vector<std::vector<std::int32_t>> shares;  // like `experts`; empty for equal ones

  bool operator==(const Seats&) const = default;
};

// The settings of an `Exchange`. Only `num_experts`, `hidden` and `topk` must be set.
struct ExchangeOptions {
  // These must be the same on all ranks.
  std::int64_t num_experts = 0;            // on all ranks together
  std::int64_t hidden = 0;                 // the usual width of a row; a call may use another
  std::int64_t topk = 0;                   // the usual number of experts for each token; likewise
  std::int64_t max_tokens = 128;           // the most in a padded, source or hooked call
  std::vector<std::int64_t> expert_ranks;  // each expert's rank; empty deals consecutive blocks
  std::optional<std::int64_t> ring_bytes;  // staging memory; the default suits the device's cache

  // These may differ, though all ranks are on CPUs or all on GPUs.
  Device device;
  std::int64_t arena_bytes = 0;           // room for `Exchange::empty`
  std::optional<std::int64_t> num_sms;    // the most SMs for a call; by default 16, and more in decoding
  std::optional<double> timeout_seconds;  // how long to wait for a live peer; by default FERRY_TIMEOUT
  InterruptCheck interrupt_check;

  // For bindings that could not convert their arguments: fails construction on every rank with this reason.
  std::string refusal;

  // The call that finds a rank lost or late masks it before it throws. Ranks may differ in this.
  bool auto_mask = false;

  Seats placement;  // in place of `expert_ranks`; the same on all ranks

  // A call that misses a rank completes without it, in a graph replay too, and throws nothing. The calls of a
  // rank that has been left out give NaN. Only for the padded layout, with no `placement`. The same on all
  // ranks.
  bool shrink = false;

  // Room for more ranks than the group has; the same on all ranks. Those beyond the group start masked, and
  // `admit` lets them in. Unless `placement` lists them, each has as many seats as rank 0, all empty.
  std::optional<std::int64_t> max_ranks;

  // Ranks may come from other hosts, though all are on one now. It holds if any of the first ranks sets it.
  bool across_nodes = false;
};

// A cast inside dispatch. Scales of one byte are packed four to an int32.
enum class Cast : std::int32_t {
  kNone,
  kFp8,       // E4M3, with an FP32 scale for each 128 values
  kFp8Pow2,   // the same, with scales rounded up to powers of two
  kFp8Ue8m0,  // those scales as exponent bytes
  kMxFp8,     // E4M3, with an exponent byte for each 32 values
  kNvFp4,     // E2M1, two to a uint8, with an E4M3 scale for each 16 values
};

// What a dispatch carries and where it lands.
struct Payload {
  Tensor x;                      // [tokens, hidden]
  std::optional<Tensor> scales;  // [tokens, any], float32 or int32, for FP8 or uint8 rows
  Cast cast = Cast::kNone;
  bool column_major_scales = false;
  std::optional<Tensor> out;  // receives the rows; in the arena, peers write to it directly
  std::optional<Tensor> out_scales;
  std::optional<float> global_scale;          // for NVFP4; 1 by default
  std::optional<Tensor> global_scale_tensor;  // the same as one float32 on the device
};

// Which experts each token chose and how their rows are to be laid out.
struct Routing {
  Tensor topk_ids;                     // [tokens, topk], int32 or int64; -1 is no expert
  std::optional<Tensor> topk_weights;  // [tokens, topk], float32
  Layout layout = Layout::kExpert;
  std::int64_t align = 1;  // expert layout: pads each group with zero rows to a multiple of this
  // Fixes the rows (padded: each expert's; source: each rank's), so that the host need not wait.
  std::optional<std::int64_t> capacity;
  bool drop_overflow = false;               // leaves out rows beyond `capacity`, in place of `Overflow`
  std::optional<std::int64_t> num_experts;  // for this call, in place of the exchange's
  RoutingExtras extras;
};

// What a dispatch returns. In the source layout the rows, scales, ids and weights are [ranks, capacity, any]
// views of the window, which they keep mapped. Their contents are valid until the combine, or until another
// call uses the decoding slots.
struct Dispatched {
  Tensor rows;                   // [rows, hidden]; padded layout: [local experts, capacity, hidden]
  std::optional<Tensor> scales;  // for each row, with a cast or `Payload::scales`
  Route route;                   // for `combine`

  // Absent when a route was reused.
  std::optional<Tensor> topk_ids;                        // rank layout: [rows, topk] local ids, or -1
  std::optional<Tensor> topk_weights;                    // rank layout: [rows, topk]; else one for each row
  std::optional<Tensor> summary;                         // see `ferry::summary`
  std::optional<std::vector<std::int32_t>> host_counts;  // absent with `capacity` too

  // Only if `Provenance` asks for them; int32.
  std::optional<Tensor> row_tokens;  // each row's token at its source
  // [route.max_arrivals, 2 + topk], a row for each token that came, by source and token: source times
  // `source_stride` plus token; source times topk plus its last slot here; and for each slot its row (rank
  // layout: its local expert), or -1. Rows not in use hold -1. With `capacity` there are at most ranks times
  // a `source_stride` other than 0.
  std::optional<Tensor> arrivals;
};

// Lets a combine in the padded layout start while its rows are still being written.
struct ReadySignals {
  Tensor signals;  // int32 [local experts, blocks], or [local experts] for one block each
  std::optional<std::int64_t> block_rows;  // an expert's rows for each signal; by default all
  std::int64_t threshold = 1;              // a block is taken once its signal has reached this
};

struct CombineOptions {
  std::vector<Tensor> biases;  // at most two, each [tokens, hidden]
  bool weighted = true;        // false leaves out the weights of the expert and padded layouts
  std::optional<Tensor> out;   // receives the sums; may be a bias, but may not overlap the rows
  std::optional<ReadySignals> ready;
  CombineExtras extras;
  std::optional<DType> out_dtype;  // that of the rows, or float32 for sums that are not rounded
  Cast cast = Cast::kNone;         // `kFp8` sends bfloat16 rows in half the bytes; padded and source layouts
};

// Views of counters on the exchange's device. Calls only add to them, so zero them to start afresh.
struct Counters {
  Tensor expert_load;       // int64 [local experts]: rows received
  Tensor wait_nanoseconds;  // int64 [ranks]: time spent waiting for each rank to join a call
};

// Which ranks share a node, and how this rank reaches the others. A mask or an admission resets it.
struct NetworkReport {
  std::vector<int> nodes;  // for each rank, the number of its node, or -1 if it is masked

  // Only if there are several.
  std::string why_apart;
  std::string nic;
  std::int64_t bytes_sent = 0;  // by this rank to other nodes
  bool is_rdma = false;         // or else `nic` is an interface for TCP
  bool uses_gpudirect = false;
  std::string why_staged;  // why a GPU's rows pass through host memory instead
  int nic_gbps = 0;        // the rate of an RDMA port; 0 if unknown
};

// Which output an `Allocator` is asked for. `kSent` and `kReceived` are the tables of the route.
enum class Output : std::int32_t {
  kRows,
  kScales,
  kTopkIds,
  kTopkWeights,
  kSummary,
  kSent,
  kReceived,
  kRowTokens,
  kArrivals
};

// Supplies memory for one output: sets `data`, and `owner` if it wishes, in a tensor that is otherwise
// complete. The memory must be aligned to 16 bytes.
using Allocator = std::function<void(Output, Tensor&)>;

// The inputs of a dispatch that a backward pass will differentiate. That pass is collective, so ranks that
// differ in this get a `Mismatch`.
enum class Gradients : std::int32_t { kNone, kRows, kRowsAndWeights };

// For `take_back`, in any unit that the caller counts. A rank that was left out stays out if its `reached` is
// below a member's `required`, because its calls would then meet the wrong ones.
struct Position {
  std::uint64_t reached = 0;
  std::uint64_t required = 0;
};

// Where one call runs. Streams are `cudaStream_t` values, and mean nothing on CPUs.
struct Launch {
  void* stream = nullptr;
  Allocator allocator;                     // by default the heap, or `cudaMallocAsync` on `stream`
  std::optional<void*> allocation_stream;  // if `allocator` uses another stream: the work waits for it
  std::optional<std::int64_t> num_sms;     // for this call, in place of the exchange's
  Hook* hook = nullptr;  // if set, a dispatch or combine only sends, and this is what `receive` takes
  Gradients gradients = Gradients::kNone;

  // If set, a small dispatch on a GPU guesses the size of its outputs, so that the GPU need not wait for the
  // host. It asks `allocator` for outputs with spare rows, and asks again if they prove too few. If they
  // suffice, this function is called with each output, cut to the rows in use.
  std::function<void(Output, const Tensor&)> shorten;
};

// One rank's end of an expert-parallel exchange. Construction, `dispatch` and `combine` are collective, and
// all ranks make them in the same order. Arguments mean what they do in Python, so the docstrings of
// `ferry.Exchange` apply, and so do the rules in docs/api.md.
//
// On a GPU, calls are queued on `Launch::stream`. Keep their inputs and routes alive until the stream has
// passed the call.
class Exchange {
 public:
  Exchange(const Group& group, const ExchangeOptions& options);
  Exchange(Exchange&&) noexcept;
  Exchange& operator=(Exchange&&) noexcept;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange();

  // Carries each token to the ranks that own its experts.
  Dispatched dispatch(const Payload& payload, const Routing& routing, const Launch& launch = {});

  // Carries new rows along an earlier route, with no planning and no wait on the host.
  Dispatched dispatch(const Payload& payload, const Route& route, const Launch& launch = {});

  // Returns the experts' rows to their tokens and sums them into [tokens, hidden].
  Tensor combine(const Tensor& rows, const Route& route, const CombineOptions& options = {},
                 const Launch& launch = {});

  // A [ranks, capacity, hidden] view of the window, for the experts' outputs in the source layout. `combine`
  // then need not copy them. Write to it only between that route's dispatch and its combine. It keeps the
  // window mapped. Not collective.
  Tensor combine_buffer(const Route& route, DType dtype, std::int64_t hidden);

  // Completes the call that filled `hook`, whose outputs are valid only after this. Not collective. If
  // another call has thrown that call's error, this throws it too.
  void receive(const Hook& hook, const Launch& launch = {});

  // Holds up the stream (on CPUs, the caller) until every rank has reached its barrier.
  void barrier(const Launch& launch = {});

  // Has the stream wait for this rank's earlier calls on any other. Not collective.
  void follow(const Launch& launch);

  // `survey` counts this rank's routing, and skips ids that are out of range. `list_experts` turns a map of
  // chosen experts into ids. Neither is collective, and both take CPU tensors whatever the exchange's device.
  void survey(const Tensor& topk_ids, const Survey& results, const Launch& launch = {});
  void list_experts(const ExpertLists& lists, const Launch& launch = {});

  // Needs no peer, and takes the whole GPU. Sums each token's rows on this rank, unweighted and in the order
  // of a combine, into `out`. `route` is in the expert layout, and `arrivals` is that of its dispatch.
  void reduce(const Tensor& rows, const Route& route, const Tensor& arrivals, const Tensor& out,
              const Launch& launch = {});

  // An uninitialised tensor in the arena, which peers can reach. It may outlive the exchange.
  Tensor empty(DType dtype, std::span<const std::int64_t> shape);
  Tensor empty(DType dtype, std::initializer_list<std::int64_t> shape) {
    return empty(dtype, std::span(shape.begin(), shape.size()));
  }

  [[nodiscard]] std::int64_t arena_room() const;  // the most bytes that `empty` could give now
  [[nodiscard]] bool in_arena(const Tensor& tensor) const;

  // Waits for this rank's calls and for `stream`, then throws any error that they met. For a call whose hook
  // has not run, it waits until the peers have made it.
  void check(void* stream = nullptr);

  // Goes on without `ranks`, and without any member that has gone: their experts contribute nothing.
  // Collective among the ranks that stay; a rank that names itself leaves. Earlier routes become void, and
  // graphs do not.
  void mask(const std::vector<std::int64_t>& ranks, void* stream = nullptr);

  // Collective. Lets in the processes that are waiting to replace masked ranks, and returns their ranks.
  std::vector<int> admit(void* stream = nullptr);

  // Collective. `sleep` frees the window, and `wake` allocates it again at the same address, so CUDA graphs
  // stay valid. Routes do not. A GPU's arena tensors wait in host memory, and must not be used meanwhile.
  // Other collective calls throw in between. If ranks were lost, `wake` masks them and then throws
  // `PeerLost`.
  void sleep(void* stream = nullptr);
  void wake(void* stream = nullptr);
  [[nodiscard]] bool is_asleep() const;

  // The next three are for `ExchangeOptions::shrink`, with which `mask` is not collective either.
  //
  // In the stream's order, fills int32 [ranks] with 1 for each rank that the results so far lack, and 0 for
  // the others. This rank's own is 1 if its calls have failed.
  void mark_left_out(const Tensor& status, const Launch& launch = {});
  // Waits for this rank's calls, and returns the same ranks.
  [[nodiscard]] std::vector<int> left_out(void* stream = nullptr);
  // Collective, among the members and `ranks`, which were left out. It waits up to the timeout for them, and
  // goes on without those that do not come. Graphs stay valid on all ranks, and earlier routes become void.
  void take_back(const std::vector<std::int64_t>& ranks, Position position = {}, void* stream = nullptr);

  // Collective. Later dispatches, replayed ones too, follow `placement`, in which each rank has as many seats
  // as before. Earlier routes still lead to the same seats. Waits as `check` does.
  void place(const Seats& placement, void* stream = nullptr);

  // Takes the place of a call that this rank cannot make: its peers get `PeerRefused` instead of waiting.
  void refuse(const std::string& reason, void* stream = nullptr);

  // Lets this rank's queued calls finish, frees everything, and throws any error not yet thrown.
  // Idempotent. Peers may close in any order. The destructor does the same, and prints the error.
  void close();

  // For the end of a process: as `close`, but frees nothing, and does nothing while a thread is in a call.
  void finish_if_idle();

  // These do not wait for a call that another thread is in.
  [[nodiscard]] Counters counters() const;
  [[nodiscard]] std::vector<int> masked() const;
  [[nodiscard]] NetworkReport network() const;
  // The seconds that a message takes to a rank on another node and back. That rank makes no call for it.
  double ping(int peer);
  [[nodiscard]] const std::string& name() const;  // as `ferry status` shows it
  // A secret, for `Group::from_ticket`. `admit` may renew it.
  [[nodiscard]] const std::string& ticket() const;
  [[nodiscard]] Seats placement() const;
  [[nodiscard]] std::vector<std::int32_t> local_experts() const;  // this rank's seats
  [[nodiscard]] int num_sms() const;                              // 0 on CPUs
  [[nodiscard]] std::int64_t window_bytes() const;                // the arena aside

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace ferry
