#pragma once

#include <exception>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/membership/membership.h"
#include "ferry/error.h"

// Turns what went wrong into errors that name the rank, the cause and the cure.
namespace ferry {

template <class... Parts>
std::string error_text(int rank, std::string_view call, const Parts&... parts) {
  return str_cat("rank ", rank, ", ", call, ": ", parts...);
}

// Throws `error` again. One of Ferry's own about this rank's arguments or resources gains the rank and the
// call.
[[noreturn]] void rethrow_naming(const std::exception_ptr& error, int rank, const char* call);

// Throws `Mismatch` unless every rank's value of `name` is the same. Blames the ranks outside the largest
// like-minded set, or those that differ from `authority`.
void require_same(int rank, const std::string& call, const std::string& name,
                  const std::map<int, std::string>& values, std::optional<int> authority = {});

// The error for the status record on this rank's control block.
std::exception_ptr diagnose(const Membership& member);

}  // namespace ferry
