#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <string>

namespace ferry {

// As much as can be read: the folders of /proc and /sys come and go, and many may not be looked at.
inline std::set<std::string> names_in(const std::filesystem::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator at(folder, error), end; !error && at != end; at.increment(error))
    names.insert(at->path().filename());
  return names;
}

// The number after `key` in a file of "key number" lines; with no key, the file's first word.
template <class Number>
std::optional<Number> number_in(const std::filesystem::path& path, const std::string& key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && word != key && file >> word;) {
  }
  Number number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace ferry
