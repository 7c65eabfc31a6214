#pragma once

#include <memory>

namespace ferry {

// Stands for a call that has sent and not yet received. Point `Launch::hook` at one, and later pass it to
// `Exchange::receive`. Keep the call's outputs, route and biases alive until then, or until the hook is
// destroyed. Destroying it first gives up those outputs, and holds up no rank.
class Hook {
 public:
  Hook() = default;
  Hook(const Hook&) = delete;
  Hook(Hook&&) noexcept = default;
  Hook& operator=(const Hook&) = delete;
  Hook& operator=(Hook&&) noexcept = default;
  ~Hook() = default;

 private:
  friend class OpenHooks;
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace ferry
