#pragma once

#include <nanobind/nanobind.h>

#include <array>

#include "ferry/exchange.h"

namespace ferry {

// Memory that the caller has set aside for some outputs, which saves a call into Python for each.
class Placed {
 public:
  void put(Output output, void* data, std::int64_t bytes) {
    places_.at(static_cast<int>(output)) = {data, bytes};
  }

  // False if there is none for this output, or too little.
  bool supply(Output output, Tensor& tensor) const {
    const auto [data, bytes] = places_.at(static_cast<int>(output));
    if (data == nullptr || bytes < tensor.span_bytes()) return false;
    tensor.data = data;
    return true;
  }

 private:
  std::array<std::pair<void*, std::int64_t>, static_cast<int>(Output::kArrivals) + 1> places_{};
};

void bind_route(nanobind::module_& module);
void bind_extras(nanobind::module_& module);

}  // namespace ferry
