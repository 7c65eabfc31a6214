#include "collective/all_gather.h"

#include "comm/checks.h"
#include "comm/cuda/backend.h"

namespace ferry {
namespace {

struct __attribute__((may_alias)) AllGatherSignature {
  Opcode opcode = Opcode::kAllGather;
  u32 unused[11] = {};
  i64 bytes = 0;
};

void check_tensors(const Tensor& in, const Tensor& out, int ranks, Device device) {
  check_tensor("in", in, "[bytes]", device, {DType::kUInt8});
  check_tensor("out", out, "[ranks, bytes]", device, {DType::kUInt8});
  check_shape("out", out, ranks, in.shape[0], "with a row like the input for each rank");
  if (in.shape[0] > 1 && (in.strides[0] != 1 || out.strides[1] != 1 || out.strides[0] < in.shape[0]))
    throw InvalidValue("in or out is strided; pass contiguous rows");
}

}  // namespace

AllGather::AllGather(const Group& group, const CommOptions& options, i32 step_bytes)
    : step_bytes_(round_up(step_bytes, AllGatherStep::kPieceBytes)), communicator_(group, options, *this) {}

Requirements AllGather::requirements(int ranks) {
  return {.banks = BankLayout::of(ranks, i64{ranks} * step_bytes_),
          .settings = {{"step_bytes", str_cat(step_bytes_)}}};
}

Fields AllGather::fields_of(const Signature& opaque) const {
  const auto& signature = opaque.as<AllGatherSignature>();
  return {{"the call", names_of(signature.opcode).in_mismatch},
          {"the bytes of in", str_cat(signature.bytes)}};
}

void AllGather::run(const Tensor& in, const Tensor& out, const Launch& launch) {
  const DeviceComm& comm = communicator_.comm();
  Backend& backend = communicator_.backend();
  const auto take_step = [&](i64 first) {
    const AllGatherStep step{
        .comm = comm,
        .header = {.signature = ferry::bit_cast<Signature>(AllGatherSignature{.bytes = in.shape[0]}),
                   .piece_columns = AllGatherStep::kPieceBytes},
        .in = in.as<std::byte>() + first,
        .out = {out.as<std::byte>() + first, out.strides[0], 1},
        .bytes = static_cast<i32>(min<i64>(step_bytes_, in.shape[0] - first))};
    if (backend.runs_on_host()) return cpu::all_gather(backend, step);
#ifdef FERRY_HAS_CUDA
    // A kernel that cannot be launched has taken no step, so a refusal takes its place.
    const auto& cuda = dynamic_cast<gpu::CudaBackend&>(backend);
    auto* all_gather = cuda.needs_network_kernels() ? gpu::all_gather<true> : gpu::all_gather<false>;
    communicator_.prepare(launch, [&] { all_gather(step, cuda.config_for(launch)); });
#endif
  };
  communicator_.record({"all_gather"}, [&] {
    communicator_.call(launch, [&] {
      communicator_.prepare(launch, [&] {
        check_launch(launch);
        check_tensors(in, out, comm.ranks, communicator_.device());
      });
      // An empty input takes a step too, since a peer's may not be empty.
      for (i64 first = 0; first < max<i64>(1, in.shape[0]); first += step_bytes_) take_step(first);
    });
  });
}

}  // namespace ferry
