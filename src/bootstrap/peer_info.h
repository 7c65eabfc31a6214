#pragma once

#include <map>
#include <string>

#include "core/text.h"

namespace ferry {

// What a rank tells its peers about itself, as lines of "name=value".
class PeerInfo {
 public:
  PeerInfo() = default;

  explicit PeerInfo(const std::string& lines) {
    std::istringstream stream(lines);
    for (std::string name, value; std::getline(stream, name, '=') && std::getline(stream, value);) {
      fields_[name] = value;
    }
  }

  template <class Value>
  void set(const std::string& name, const Value& value) {
    std::ranges::replace(fields_[name] = str_cat(value), '\n', ' ');
  }

  [[nodiscard]] std::string get(const std::string& name) const {
    const auto field = fields_.find(name);
    return field == fields_.end() ? "" : field->second;
  }

  [[nodiscard]] u64 number(const std::string& name) const { return std::stoull(get(name)); }
  [[nodiscard]] const std::map<std::string, std::string>& fields() const { return fields_; }

  [[nodiscard]] std::string lines() const {
    std::string result;
    for (const auto& [name, value] : fields_) result += str_cat(name, "=", value, "\n");
    return result;
  }

 private:
  std::map<std::string, std::string> fields_;
};

using PeerInfos = std::map<int, PeerInfo>;  // by rank

}  // namespace ferry
