#pragma once

#include "ops/moe/checks/arguments.h"
#include "ops/moe/moe.h"

namespace ferry {

// Turns a call's checked arguments and its outputs into the plain values that its steps take.
class StepMaker {
 public:
  StepMaker(const Moe& moe, const Launch& launch)
      : moe_(moe),
        comm_(moe.comm()),
        hooked_(launch.hook != nullptr || comm_.shrinks),
        gradients_(launch.gradients) {}

  [[nodiscard]] CountStep count(const Payload& payload, const Routing& routing, const Route& route,
                                const WireFormat& wire, i32 room) const;
  [[nodiscard]] IndexStep index(const Routing& routing, const CountStep& count, const Dispatched& got) const;
  [[nodiscard]] DispatchStep dispatch(const Payload& payload, const WireFormat& wire,
                                      const Dispatched& got) const;

  [[nodiscard]] static SlotDispatchStep planned_in_slots(const CountStep& count, const IndexStep& index,
                                                         const DispatchStep& rows);
  [[nodiscard]] SlotDispatchStep reused_in_slots(const Route& route, const WireFormat& wire,
                                                 const DispatchStep& rows) const;

  [[nodiscard]] CombineStep combine(const Tensor& rows, const Route& route, const CombineOptions& options,
                                    const Tensor& out) const;

 private:
  [[nodiscard]] Header header(Opcode kind, const Route& route, const WireFormat& wire) const;
  [[nodiscard]] CountStep count_without_ids(const Route& route, const WireFormat& wire, i32 room) const;
  [[nodiscard]] Exposure exposure_of(const Route& route, const Tensor& rows,
                                     const std::optional<Tensor>& scales) const;

  template <class Step>
  [[nodiscard]] Step moving(Opcode kind, const Route& route, const WireFormat& wire) const;

  const Moe& moe_;
  const DeviceComm& comm_;
  bool hooked_;
  Gradients gradients_;
};

}  // namespace ferry
