#pragma once

#include <algorithm>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "core/base.h"
#include "core/function_ref.h"

namespace ferry {

template <class... Parts>
std::string str_cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// `last` is the last separator, if that is another.
template <class Parts>
std::string joined(const Parts& parts, const char* separator, const char* last = nullptr) {
  std::string result;
  for (std::size_t at = 0; const auto& part : parts) {
    if (at++ > 0) result += at == std::size(parts) && last != nullptr ? last : separator;
    result += str_cat(part);
  }
  return result;
}

// Empty unless all of `text` is one number.
std::optional<int> parse_int(const std::string& text);

// Up to the first word that is not a number.
std::vector<int> parse_ints(const std::string& text);

// The items between separators, less the spaces around them and any that are then empty.
std::vector<std::string> split(std::string_view list, char separator);

std::string to_hex(std::string_view bytes);
std::string from_hex(const std::string& digits);

// "rank 3", or "ranks 0, 2 and 5".
std::string ranks_text(const std::vector<int>& ranks);

// A message says more than the number about at most so many ranks.
inline constexpr std::size_t kMostDescribed = 8;

// What `describe` says of each of the first, and then "and likewise ranks 9 and 10".
std::string describe_each(const std::vector<int>& ranks, const char* separator,
                          FunctionRef<std::string(int)> describe);

// For fixed fields in shared memory, which another process may have left without their last byte.
template <std::size_t kSize>
std::string text_in(const char (&field)[kSize]) {
  return {&field[0], std::find(&field[0], &field[kSize], '\0')};
}

template <std::size_t kSize>
void put_text(char (&field)[kSize], std::string_view value) {
  field[value.copy(&field[0], kSize - 1)] = '\0';
}

// "1.5 GiB".
std::string bytes_text(i64 bytes);

std::string host_name();

// What `errno` says.
std::string errno_text();

// The variable's value, unless it is unset or empty.
std::optional<std::string> env_text(const char* name);

// Throws `InvalidValue` unless the variable is unset, empty or a number of at least `least`.
std::optional<double> env_number(const char* name, double least);

// One of the `choices`, or `usual` if the variable is unset or empty. Throws `InvalidValue` for any other
// value.
std::string env_choice(const char* name, const char* usual, const std::vector<std::string>& choices);

}  // namespace ferry
