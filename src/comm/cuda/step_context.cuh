#pragma once

#include <cuda/ptx>

#include "comm/cuda/remote_signals.cuh"
#include "comm/shrink_step.h"
#include "comm/step_rules.h"
#include "transport/channel.cuh"

namespace ferry::gpu {

// What a kernel's blocks wrote that the last of them must answer for.
enum class Wrote {
  kOnlyRows,  // nothing: rows for peers had signals of their own
  kTables,    // what the last block goes on to read
  kToPeers,   // rows for peers, which the last block signals
};

// A block's view of the step, in shared memory.
struct StepShared {
  Header own;
  StepState step_state;
  u64 began;
  Outcome outcome;
  i32 most_items;
  u32 last_abort_check;
  bool is_leader;  // the first block in (in the slots block 0, which always is), and later the last out
  bool last_out;
  bool stalled;     // the control block says that this step is waiting
  bool will_abort;  // see `BankState::kNeverFree`
  bool any_exposes;
  bool exposes[kKernelRanks];
  i32 piece_columns[kKernelRanks];
  std::byte* windows[kKernelRanks];
};

// This rank's part in one step: its header, its signals, its waits and its ending. Methods marked "block" are
// called by every thread of a block, and those marked "warp" by every lane of a warp.
// `Op` is `PlainOp`, or adds to it.
template <class Op>
class BasicStepContext {
 public:
  static constexpr i32 kLeastThreads = round_up(kKernelRanks, 128);  // one for each peer

  __device__ BasicStepContext(const DeviceComm& comm, StepShared& state, i32 blocks)
      : comm_(comm), state_(state), blocks_(blocks) {}

  [[nodiscard]] __device__ const StepState& step_state() const { return state_.step_state; }
  [[nodiscard]] __device__ u64 number() const { return step_state().number; }
  [[nodiscard]] __device__ i32 most_items() const { return state_.most_items; }
  [[nodiscard]] __device__ bool is_leader() const { return state_.is_leader; }
  [[nodiscard]] __device__ Header& own_header() const { return state_.own; }
  [[nodiscard]] __device__ Window window_of(i32 peer) const { return {state_.windows[peer], comm_.layout}; }
  [[nodiscard]] __device__ bool reaches(i32 peer) const { return state_.windows[peer] != nullptr; }
  [[nodiscard]] __device__ Bank bank_of(i32 peer) const { return window_of(peer).bank(step_state().bank()); }
  [[nodiscard]] __device__ Bank own_bank() const { return comm_.window().bank(step_state().bank()); }
  [[nodiscard]] __device__ Nodes nodes() const { return Nodes(comm_); }
  [[nodiscard]] __device__ bool is_remote(i32 peer) const { return nodes().is_remote(peer); }
  [[nodiscard]] __device__ bool is_local(i32 peer) const { return reaches(peer) && !is_remote(peer); }
  [[nodiscard]] __device__ Bank bank_from(i32 peer) const {
    return nodes().window_from(peer).bank(step_state().bank(), nodes().recv_window_for(peer));
  }
  [[nodiscard]] __device__ bool exposes(i32 peer) const { return state_.exposes[peer]; }
  [[nodiscard]] __device__ i32 piece_columns(i32 peer) const { return state_.piece_columns[peer]; }
  [[nodiscard]] __device__ const Header* headers() const { return comm_.window().headers(step_state()); }

  [[nodiscard]] __device__ Outcome outcome() const {
    return static_cast<Outcome>(*static_cast<volatile u32*>(outcome_word()));
  }

  // Block. False if the step is skipped.
  template <class MakeHeader>
  __device__ bool begin(MakeHeader make_header, Part part = {}) const {
    open(make_header, part);
    return has_begun();
  }

  // The two halves of `begin`, between which the other warps may work. This one is for the first
  // `kLeastThreads`. Everything is read on the device, so a graph replay sees fresh values.
  template <class MakeHeader>
  __device__ void open(MakeHeader make_header, Part part) const {
    Progress& progress = comm_.progress();
    if (deals_with_peer()) state_.windows[this_thread()] = comm_.window().head().windows[this_thread()];
    // Each of these waits for memory, so each has its own warp.
    if (this_thread() == kWarpLanes) {
      state_.step_state = StepState::at_start(progress, part);
      state_.outcome = step_state().outcome;
      if (!part.sends()) [[unlikely]]
        state_.own = headers()[comm_.rank];
    } else if (this_thread() == 2 * kWarpLanes) {
      if (part.sends()) state_.own = make_header();
    } else if (this_thread() == 3 * kWarpLanes) {
      state_.began = cuda::ptx::get_sreg_globaltimer();
      state_.most_items = 0;
      state_.last_abort_check = 0;
      state_.stalled = state_.will_abort = state_.any_exposes = false;
      state_.is_leader = blockIdx.x == 0;
      if (part.needs_bank) {
        atomicAdd(&progress.blocks_in, 1);
      } else {
        state_.is_leader = atomicAdd(&progress.blocks_in, 1) == 0;
      }
    }
  }

  // Block.
  [[nodiscard]] __device__ bool has_begun() const {
    __syncthreads();
    return step_state().outcome == Outcome::kFine;
  }

  // Block. Waits until peers have no more use for the places that this step's header and its payload go to.
  __device__ bool await_turn() const {
    return step_state().follows_agreement || cold_path([*this] { return await_earlier_steps(false); });
  }

  // Block. Also waits until every peer has emptied the bank, or has shown that this step cannot succeed.
  __device__ bool await_bank() const {
    if (step_state().follows_agreement && step_state().credit == 0) [[likely]]
      return true;
    return cold_path([*this] { return await_earlier_steps(true); });
  }

  [[nodiscard]] __device__ bool may_write_banks() const {
    return !state_.will_abort && state_.own.has_usable_plan();
  }

  // Block. Releases the header and all that the block wrote before its last barrier.
  __device__ void publish() const {
    if (nodes().are_several() && this_warp() == 0) post_header(comm_, state_.own, number());
    if (!deals_with_peer() || !is_local(this_thread())) return;
    Header& copy = window_of(this_thread()).header(number(), comm_.rank);
    constexpr i32 kWords = offsetof(Header, step) / sizeof(u64);
    for (i32 i = 0; i < kWords / 2; ++i)
      reinterpret_cast<uint4*>(&copy)[i] = reinterpret_cast<const uint4*>(&state_.own)[i];
    reinterpret_cast<u64*>(&copy)[kWords - 1] = reinterpret_cast<const u64*>(&state_.own)[kWords - 1];
    signal_release(copy.step, number());
  }

  // Warp. False if the step was aborted. Across nodes, the first warp of the leader block must be among
  // those that call this, and if the payloads are large, so must all of that block's.
  __device__ bool await_headers() const {
    if (step_state().settled) return true;
    const u64 step = number();
    return await_remote_headers() && await_each_peer([&](i32 peer) {
             return has_reached(comm_.window().header(step, peer).step, step);
           });
  }

  // Warp. True if the headers agree with this rank's. Several warps may do this, since all write the same.
  __device__ bool validate_headers() const {
    Outcome verdict = Outcome::kFine;
    for_range(this_lane(), comm_.ranks, kWarpLanes, [&](i32 peer) {
      const Header header = headers()[peer];
      verdict = max(verdict, validate(header, state_.own));
      state_.piece_columns[peer] = header.piece_columns;
      state_.exposes[peer] = header.exposure.exposed();
      if (header.exposure.exposed()) state_.any_exposes = true;
    });
    fail(verdict);
    return in_all_lanes(verdict == Outcome::kFine);
  }

  // Warp.
  __device__ bool handshake() const { return await_headers() && validate_headers(); }

  // Block. Waits for all headers, and is true if they agree with this rank's. Then `note(rank, header)` is
  // called for each.
  template <class Note>
  __device__ bool collect(Note note) const {
    if (this_warp() == 0 && handshake()) {
      for_range(this_lane(), comm_.ranks, kWarpLanes, [&](i32 peer) {
        atomicMax(&state_.most_items, headers()[peer].panel_items);
        note(peer, headers()[peer]);
      });
    }
    return all_fine();
  }

  // Block. Also fills `peers`.
  template <class Step, class View>
  __device__ bool collect_peers(const Step& step, View* peers) const {
    return collect([&](i32 peer, const Header& header) { peers[peer] = view_of(step, peer, header); });
  }

  // Block. The first block to run is the leader.
  __device__ bool announce() const {
    if (!is_leader()) return true;
    if (!await_turn()) return false;
    publish();
    return true;
  }

  // By the first warp, at least, of a step through the rings, once the headers agree.
  __device__ void become_gateway(const Ring& ring, const RowFormat& format, i32 summing_warps = 0) const {
    if (nodes().are_several() && is_leader() && this_warp() == 0)
      post_gateway_args<Op>(comm_, step_state(), ring, format, summing_warps);
  }

  // Says that a ring's slot has been written. Releases; pairs with `wait`.
  __device__ void signal_written(u64& word, i32 item) const {
    signal_release(word, sequence_value(step_state().epoch, item));
  }

  // Says that a ring's slot has been read. The values have arrived by then, so there is nothing left to
  // order.
  __device__ void signal_read(u64& word, i32 item) const {
    signal_relaxed(word, sequence_value(step_state().epoch, item));
  }

  // Says that a piece of a bank has been written. Releases; pairs with `await_flag`.
  __device__ void raise_flag(u64& flag) const { signal_release(flag, number()); }

  // These acquire, and are false if the step was aborted.
  __device__ bool wait_for(u64& word, u64 value) const {
    return wait_until([&] { return has_reached(word, value); });
  }
  __device__ bool wait(u64& word, i32 item) const {
    return wait_for(word, sequence_value(step_state().epoch, item));
  }
  __device__ bool await_flag(u64& flag) const { return wait_for(flag, number()); }

  // For a wait beside that for the headers. A peer whose header differs may never raise the flag.
  __device__ void await_flag_or_failure(u64& flag) const {
    wait_until([&] { return has_reached(flag, number()) || outcome() != Outcome::kFine; });
  }

  // For the pieces that hold a row's bytes from `begin` to `end`.
  __device__ bool await_pieces(const RowSlot& slot, i32 begin, i32 end, u32 piece_bytes) const {
    bool arrived = true;
    for_range(static_cast<i32>(begin / piece_bytes * piece_bytes), end, piece_bytes,
              [&](i32 at) { arrived = arrived && await_flag(slot.flag(at)); });
    return arrived;
  }

  // Warp. For all the pieces into which `source` has cut a row.
  __device__ bool await_row(const RowSlot& slot, const RowFormat& format, i32 source) const {
    const i32 piece_bytes = piece_columns(source) * format.element_bytes;
    bool arrived = true;
    for_range(this_lane() * piece_bytes, format.whole().value_bytes, kWarpLanes * piece_bytes,
              [&](i32 at) { arrived = arrived && await_flag(slot.flag(at)); });
    return in_all_lanes(arrived);
  }

  __device__ bool await_ready(i32& signal, i32 threshold) const {
    const bool opened = wait_until([&] { return read_acquire(signal) >= threshold; }, true);
    // The last rows are all taken from the work counter while they wait, and so show no progress.
    if (state_.stalled) atomicAdd(&comm_.progress().ready_flags_passed, 1);
    return opened;
  }

  __device__ void fail(Outcome outcome) const {
    if (outcome != Outcome::kFine) atomicMax(outcome_word(), static_cast<u32>(outcome));
  }

  // Block.
  [[nodiscard]] __device__ bool all_fine() const {
    __syncthreads();
    return __syncthreads_and(outcome() == Outcome::kFine) != 0;
  }

  // Block. True in the last block to get here.
  __device__ bool leave(Wrote wrote) const {
    __syncthreads();
    if (step_state().part.needs_bank && outcome() == Outcome::kFine && !state_.any_exposes)
      pdl_launch_dependents();
    if (this_thread() == 0) count_out(wrote);
    __syncthreads();
    return state_.last_out;
  }

  // The same, where the last block goes on to wait for peers. `signal()` releases the block's writes
  // meanwhile.
  template <class Signal>
  __device__ bool leave_to_wait(Signal signal) const {
    const bool fine = all_fine();
    if (this_thread() == kLeastThreads - 1) count_out(Wrote::kOnlyRows);
    __syncwarp();
    if (fine) signal();
    __syncthreads();
    return state_.last_out;
  }

  // Last block. See `Release`.
  __device__ bool release_exposed(bool mutual) const {
    const Release release{state_.own.exposure.exposed(), mutual};
    if (outcome() != Outcome::kFine) [[unlikely]]
      return false;
    if (!state_.any_exposes || !release.is_needed()) [[likely]]
      return true;
    __syncthreads();
    if (const i32 peer = this_thread(); deals_with_peer() && peer != comm_.rank) {
      if (exposes(peer)) {
        signal_release(window_of(peer).head().done[comm_.rank], step_state().done_mark());
      }
      // Every block's rows have arrived by now, so one that was overwritten comes with its revocation.
      const u64 awaited = release.awaited_mark(step_state(), exposes(peer));
      u64 mark = 0;
      wait_until([&] {
        mark = read_acquire(comm_.window().head().done[peer]);
        return mark >= awaited;
      });
      if (mark == step_state().revoked_mark()) fail(Outcome::kAborted);
    }
    return all_fine();
  }

  // By a block of `kLeastThreads`, in place of all the rest.
  template <class Forget>
  __device__ void take(const ShrinkStep& step, Forget forget) const {
    if (this_thread() == 0) {
      state_.step_state = StepState::at_start(comm_.progress(), step.part);
      state_.outcome = Outcome::kFine;
      state_.own.signature.opcode = Opcode::kShrink;
      state_.last_abort_check = 0;
      state_.stalled = false;
    }
    const i32 peer = this_thread();
    // A remote rank that this step leaves out is remote no more, and must not pass for a local peer.
    if (deals_with_peer())
      state_.windows[peer] = is_remote(peer) ? nullptr : comm_.window().head().windows[peer];
    __syncthreads();
    const Shrinking shrinking(step, step_state());
    if (step.stage == ShrinkStage::kReport) shrinking.report(this_block());
    if (!shrinking.waits()) return;
    if (deals_with_peer()) {
      const Window from = nodes().window_from(peer);
      u32 period = abort_check_period();
      await_peer(
          peer, [] { return true; }, cuda::ptx::get_sreg_globaltimer(),
          [&](i32 /*peer*/) {
            if (shrinking.needs_no_more(peer, from)) return true;
            // That reads host memory too.
            if (period == abort_check_period()) return false;
            period = abort_check_period();
            return shrinking.try_to_leave_out(peer, from, is_remote(peer), forget);
          });
    }
    __syncthreads();
    pdl_launch_dependents();
    if (this_thread() != 0) return;
    shrinking.end(outcome() == Outcome::kAborted);
    if (state_.stalled && outcome() == Outcome::kFine) signal_relaxed(comm_.control_block->waiting_in, 0);
  }

  // Last block. Records the outcome. `panels` is how many times `panel_items` passed through each ring.
  // `may_shrink` is for the only whole steps of an exchange that shrinks: barriers and refusals.
  __device__ void finish(i32 panels, bool may_shrink = false) const {
    if (nodes().are_several()) cold_path([*this, panels] { finish_with_other_nodes(panels > 0); });
    Progress& progress = comm_.progress();
    if (this_thread() < kWorkCounters) progress.work_counters[this_thread()].next = 0;
    // In a warp of its own, so that the recorder runs beside the rest.
    if (this_thread() == kWarpLanes) {
      step_state().log(*comm_.control_block, state_.own.signature.opcode, outcome(), state_.began,
                       cuda::ptx::get_sreg_globaltimer());
    }
    if (outcome() != Outcome::kFine || step_state().part.phase != Phase::kWhole || state_.stalled ||
        (may_shrink && comm_.shrinks)) [[unlikely]] {
      return cold_path([*this, panels] { finish_in_full(panels); });
    }
    if (this_thread() != 0) return;
    StepState whole = step_state();
    whole.part.phase = Phase::kWhole;  // lets the compiler drop the rest
    whole.settled = false;
    record({comm_, whole, Outcome::kFine}, panels);
  }

 private:
  [[nodiscard]] __device__ bool deals_with_peer() const { return this_thread() < comm_.ranks; }
  [[nodiscard]] __device__ u32* outcome_word() const { return reinterpret_cast<u32*>(&state_.outcome); }

  // By one thread.
  __device__ void count_out(Wrote wrote) const {
    // One word counts the blocks that left, those that were aborted and those that stalled.
    constexpr u32 kFieldBits = 10;
    constexpr u32 kField = (1U << kFieldBits) - 1;
    const u32 own = 1 | (outcome() == Outcome::kAborted ? 1U << kFieldBits : 0) |
                    (state_.stalled ? 1U << (2 * kFieldBits) : 0);
    u32& word = comm_.progress().blocks_out;
    // Only a plain success can do without the fence, because nothing is left to do after it.
    const bool fenced =
        wrote == Wrote::kTables || own != 1 || outcome() != Outcome::kFine || state_.any_exposes;
    const u32 all =
        own + (wrote == Wrote::kToPeers ? system_word(word).fetch_add(own, cuda::memory_order_acq_rel)
               : fenced                 ? cuda::atomic_ref<u32, cuda::thread_scope_device>(word).fetch_add(
                              own, cuda::memory_order_acq_rel)
                        : atomicAdd(&word, own));
    state_.last_out = (all & kField) == blocks_;
    state_.stalled = (all >> (2 * kFieldBits)) != 0;
    state_.is_leader = state_.last_out;
    if (state_.last_out && ((all >> kFieldBits) & kField) != 0) fail(Outcome::kAborted);
  }

  __device__ void record(const Commit& commit, i32 panels) const {
    commit.record(state_.own, static_cast<u64>(most_items()) * panels);
    Progress& progress = comm_.progress();
    progress.blocks_in = progress.blocks_out = 0;
    progress.next_own_item = progress.next_peer_item = 0;
    progress.bad_input = 0;
  }

  // Block. Rows that this rank does not wait for may still be on their way from one node, and must not land
  // on those that another sends once this rank has said that the bank is free.
  __device__ void finish_with_other_nodes(bool used_rings) const {
    const Outcome result = outcome();
    __syncthreads();
    if (this_warp() == 0) {
      const StepState& now = step_state();
      bool fine = true;
      if (used_rings && result == Outcome::kFine) {
        if (!Op::node_sums(state_.own).wanted) post_last_forward_requests(comm_);
        fine = in_all_lanes(this_lane() != 0 || wait_for(nodes().fifo().gateway_done, number()));
      }
      if (fine && now.serves_peers(result)) post_end_of_step(comm_, number());
      if (now.frees_bank(result)) fine = fine && await_end_of_step(number());
      if (fine && now.gives_credit(result)) post_credits(comm_, now);
      // So that a rank which dies after its call has spoilt no peer's. A hook's rows leave while no SM waits.
      if (this_lane() == 0)
        now.part.phase == Phase::kSend ? nodes().leave_to_proxy() : nodes().await_handover();
    }
    __syncthreads();
  }

  // Warp.
  __device__ bool await_end_of_step(u64 step) const {
    bool came = true;
    nodes().for_each_rank([&](i32 peer, bool remote) {
      came = came && (!remote || wait_for(nodes().staging_window().head().end_of_step[peer], step));
    });
    return in_all_lanes(came);
  }

  // Warp.
  __device__ bool await_remote_headers() const {
    if (!nodes().are_several() || !is_leader()) return true;
    const i32 warps = Op::has_large_payload(state_.own) ? static_cast<i32>(blockDim.x) / kWarpLanes : 1;
    if (this_warp() >= warps) return true;
    if (!await_headers_of(number())) return false;
    fetch_headers<Op>(comm_, step_state(), state_.own, warps);
    return true;
  }

  __device__ void finish_in_full(i32 panels) const {
    const Commit commit{comm_, step_state(), outcome()};
    if (const i32 peer = this_thread(); deals_with_peer()) {
      commit.keep_header(peer);
      if (is_local(peer))
        commit.signal(Channel<Path::kMapped>(window_of(peer)), state_.own.exposure.exposed());
    }
    __syncthreads();
    if (this_thread() != 0) return;
    commit.end_sending();
    record(commit, panels);
    commit.report(state_.stalled);
  }

  __device__ bool await_earlier_steps(bool for_bank) const {
    const auto await_last_step = [&] {
      return await_headers_of(number() - 1) && (!kAcrossNodes || await_end_of_step(number() - 1));
    };
    if (this_warp() == 0 && (step_state().follows_agreement || await_last_step()) && for_bank &&
        step_state().credit != 0) {
      await_each_peer([&](i32 peer) {
        const BankState bank = bank_state(step_state(), nodes().window_from(peer), peer, reaches(peer));
        if (bank == BankState::kNeverFree) state_.will_abort = true;
        return bank != BankState::kInUse;
      });
    }
    return all_fine();
  }

  __device__ bool await_headers_of(u64 step) const {
    return await_each_peer(
        [&](i32 peer) { return has_reached(nodes().window_from(peer).header(step, peer).step, step); });
  }

  // Warp. One warp of the rank also keeps count of the time that each peer takes.
  template <class Arrived>
  __device__ bool await_each_peer(Arrived arrived) const {
    bool came = true;
    const u64 start = cuda::ptx::get_sreg_globaltimer();
    const auto keeps_count = [&] { return threadIdx.x < kWarpLanes && is_leader(); };
    for_range(this_lane(), comm_.ranks, kWarpLanes,
              [&](i32 peer) { came = came && await_peer(peer, keeps_count, start, arrived); });
    return in_all_lanes(came);
  }

  template <class KeepsCount, class Arrived>
  __device__ bool await_peer(i32 peer, KeepsCount keeps_count, u64 start, Arrived arrived) const {
    u64 seen = start;
    const bool came = wait_until([&] {
      if (arrived(peer)) return true;
      seen = cuda::ptx::get_sreg_globaltimer();
      return false;
    });
    if (seen != start && keeps_count() && peer != comm_.rank)
      ThreadGroup::add(comm_.window().head().wait_nanoseconds[peer], static_cast<i64>(seen - start));
    return came;
  }

  template <class Arrived>
  __device__ bool wait_until(Arrived arrived, bool for_ready = false) const {
    constexpr u32 kEagerPolls = 256;
#pragma unroll 1
    for (u32 polls = 0; !arrived();) {
      if (polls < kEagerPolls) [[likely]] {
        ++polls;
        pause_polling();
      } else if (!check_abort(*this, for_ready)) {
        return false;
      }
    }
    return true;
  }

  __device__ static u32 abort_check_period() {
    constexpr int kPeriodBits = 20;  // cycles: about half a millisecond
    return static_cast<u32>(clock64() >> kPeriodBits);
  }

  // Tells the watchdog how far a rank has got, since one that never has to wait would not do so itself. In
  // the slots only ready signals slow a sender down, and then it does wait. Each register that this takes is
  // one that every wait must spare.
  __device__ void note_progress(u32 period) const {
    const i32 rank = static_cast<i32>(__umulhi(period * 0x9E37'79B9U, comm_.ranks));  // each in turn
    if (!is_local(rank)) return;
    const volatile Progress& progress = window_of(rank).head().progress;
    comm_.control_block->items[rank] =
        progress.next_own_item + progress.next_peer_item + progress.ready_flags_passed;
  }

  // One turn of a long wait; false if the step is aborted. Reads of one word of host memory are served one
  // after another. If every waiting lane made them, they would queue for milliseconds, so a block makes one
  // in each period.
  __device__ __noinline__ static bool check_abort(BasicStepContext context, bool for_ready) {
    const u32 period = abort_check_period();
    if (atomicExch(&context.state_.last_abort_check, period) != period) {
      ControlBlock& control_block = *context.comm_.control_block;
      // Not in the first turn, which ordinary calls take too.
      if (context.state_.stalled) context.note_progress(period);
      context.state_.stalled = true;
      control_block.waiting_opcode = context.state_.own.signature.opcode;
      signal_relaxed(control_block.waiting_in, context.number());
      if (for_ready) signal_relaxed(control_block.gated, 1);
      if (read_relaxed(control_block.abort_from) <= context.number()) context.fail(Outcome::kAborted);
    }
    __nanosleep(250);
    return context.outcome() != Outcome::kAborted;
  }

  const DeviceComm& comm_;
  StepShared& state_;
  i32 blocks_;
};

}  // namespace ferry::gpu
