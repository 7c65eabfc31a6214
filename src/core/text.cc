#include "core/text.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <iomanip>
#include <iterator>
#include <system_error>

#include "ferry/error.h"

namespace ferry {

std::optional<int> parse_int(const std::string& text) {
  int number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, problem] = std::from_chars(text.data(), end, number);
  return problem == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

std::vector<int> parse_ints(const std::string& text) {
  std::istringstream words(text);
  return {std::istream_iterator<int>(words), std::istream_iterator<int>()};
}

std::vector<std::string> split(std::string_view list, char separator) {
  std::istringstream stream{std::string(list)};
  std::vector<std::string> items;
  for (std::string item; std::getline(stream >> std::ws, item, separator);) {
    item.erase(item.find_last_not_of(' ') + 1);
    if (!item.empty()) items.push_back(item);
  }
  return items;
}

std::string to_hex(std::string_view bytes) {
  std::ostringstream digits;
  for (const char byte : bytes)
    digits << std::hex << std::setw(2) << std::setfill('0') << +static_cast<u8>(byte);
  return digits.str();
}

std::string from_hex(const std::string& digits) {
  std::string bytes;
  for (std::size_t at = 0; at < digits.size(); at += 2)
    bytes += static_cast<char>(std::stoi(digits.substr(at, 2), nullptr, 16));
  return bytes;
}

std::string ranks_text(const std::vector<int>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + joined(ranks, ", ", " and ");
}

std::string describe_each(const std::vector<int>& ranks, const char* separator,
                          FunctionRef<std::string(int)> describe) {
  std::string result;
  for (std::size_t i = 0; i < min(ranks.size(), kMostDescribed); ++i)
    result += (i == 0 ? "" : separator) + describe(ranks[i]);
  if (ranks.size() <= kMostDescribed) return result;
  return result + ", and likewise " + ranks_text({ranks.begin() + kMostDescribed, ranks.end()});
}

std::string bytes_text(i64 bytes) {
  constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return str_cat(std::fixed, std::setprecision(unit == 0 ? 0 : 1), value, " ", kUnits[unit]);
}

std::string host_name() {
  char name[256]{};
  ::gethostname(&name[0], sizeof(name));
  return text_in(name);
}

std::string errno_text() { return std::generic_category().message(errno); }

std::optional<std::string> env_text(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Ferry never sets a variable
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<double> env_number(const char* name, double least) {
  const auto value = env_text(name);
  if (!value) return std::nullopt;
  char* end = nullptr;
  const double number = std::strtod(value->c_str(), &end);
  if (*end != '\0' || !(number >= least)) {
    throw InvalidValue(str_cat(name, " is \"", *value, "\"; set it to a number of at least ", least));
  }
  return number;
}

std::string env_choice(const char* name, const char* usual, const std::vector<std::string>& choices) {
  std::string value = env_text(name).value_or(usual);
  if (std::ranges::count(choices, value) != 0) return value;
  throw InvalidValue(str_cat(name, " is \"", value, "\"; set it to ", joined(choices, ", ", " or ")));
}

}  // namespace ferry
