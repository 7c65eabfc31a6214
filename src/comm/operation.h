#pragma once

#include <string>
#include <utility>
#include <vector>

#include "comm/backend.h"
#include "comm/shrink_step.h"

namespace ferry {

struct Generation;
struct Membership;

// Values by name, as text. An error for ranks that differ in one shows them.
using Fields = std::vector<std::pair<const char*, std::string>>;

struct Requirements {
  i64 state_bytes = 0;  // see `Window::operation_state`
  i64 least_ring_bytes = 0;
  BankLayout banks;
  Fields settings;  // must be the same on all ranks
};

// Something that all ranks change together, in a call. One that dies in that call may leave some members with
// the change made and others with it only proposed. The next generation takes the highest version.
struct SharedState {
  const char* name = "";
  u64 version = 0;
  std::string current;
  std::string proposed;
};

// All that a communicator knows of the operations that run on it.
class Operation {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  // Set-up, in this order. The first checks the operation's options, and if
  // either throws on one rank, creation fails on all.
  virtual Requirements requirements(int ranks) = 0;
  virtual void start(Backend& /*backend*/) {}

  // For each generation, in this order. The window of `next` holds zeros, and no peer can use it yet.
  [[nodiscard]] virtual SharedState shared_state() const { return {}; }
  virtual void init_window(const Membership& /*member*/, const Generation& /*next*/) const {}
  virtual void enter(const Membership& /*member*/, u64 /*state_version*/) {}

  // Only for an operation with hooks, which runs a later phase of the step that `part.hook` names, and for
  // one that can shrink.
  virtual void resume(Part /*part*/, const Launch& /*launch*/) {}
  virtual void run_shrink(const ShrinkStep& /*step*/, const Launch& /*launch*/) {}

  // For the errors of failed steps. `call` names the step.
  [[nodiscard]] virtual Fields fields_of(const Signature& signature) const = 0;
  [[nodiscard]] virtual std::string describe_fault(const Header& /*header*/) const { return {}; }
  virtual void throw_if_overflowed(const Membership& /*member*/, const std::string& /*call*/) const {}
};

}  // namespace ferry
