#pragma once

#include <filesystem>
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

}  // namespace ferry
