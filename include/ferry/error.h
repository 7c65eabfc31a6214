#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace ferry {

// The base of everything Ferry throws. `ranks()` lists the ranks at fault, where they are known.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), ranks_(std::move(ranks)) {}

  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }

 private:
  std::vector<int> ranks_;
};

// An argument of this rank has a wrong value, shape or device.
struct InvalidValue : Error {
  using Error::Error;
};

// An argument of this rank has a wrong type or dtype.
struct InvalidType : Error {
  using Error::Error;
};

// The machine lacks something: memory, descriptors, a driver, a supported card, peer access.
struct ResourceError : Error {
  using Error::Error;
};

// More rows were bound for a rank than its `capacity` or `out` holds.
struct Overflow : Error {
  using Error::Error;
};

// The ranks made different calls, or passed settings that must agree and do not.
struct Mismatch : Error {
  using Error::Error;
};

// A peer rejected its own arguments, so the call took place on no rank.
struct PeerRefused : Mismatch {
  using Mismatch::Mismatch;
};

// A peer died, closed its exchange or was masked, before it had finished a call that this rank made.
struct PeerLost : Error {
  using Error::Error;
};

// A live peer did not join a call within the time limit.
struct PeerTimeout : Error {
  using Error::Error;
};

// The name of the error's class.
inline const char* kind_of(const Error& error) {
  const auto is = [&]<class Kind>() { return dynamic_cast<const Kind*>(&error) != nullptr; };
  if (is.operator()<InvalidValue>()) return "InvalidValue";
  if (is.operator()<InvalidType>()) return "InvalidType";
  if (is.operator()<ResourceError>()) return "ResourceError";
  if (is.operator()<Overflow>()) return "Overflow";
  if (is.operator()<PeerRefused>()) return "PeerRefused";
  if (is.operator()<Mismatch>()) return "Mismatch";
  if (is.operator()<PeerLost>()) return "PeerLost";
  if (is.operator()<PeerTimeout>()) return "PeerTimeout";
  return "Error";
}

}  // namespace ferry
