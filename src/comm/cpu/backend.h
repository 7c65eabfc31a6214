#pragma once

#include "comm/backend.h"
#include "comm/cpu/step_context.h"

namespace ferry::cpu {

// What an operation's CPU steps need beyond `Backend`.
class CpuBackend : public Backend {
 public:
  [[nodiscard]] virtual const Waiting& waiting() const = 0;
};

}  // namespace ferry::cpu
