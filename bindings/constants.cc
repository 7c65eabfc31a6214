#include "ferry/exchange.h"
#include "module.h"

namespace nb = nanobind;

namespace ferry {
namespace {

// Each name stands at the position of its value. Null is None.
template <class Enum>
nb::tuple names_by_value(std::initializer_list<std::pair<Enum, const char*>> names) {
  nb::list ordered;
  for (std::size_t count = 0; count < names.size(); ++count) ordered.append(nb::none());
  for (const auto& [value, name] : names) {
    if (name != nullptr) ordered[static_cast<int>(value)] = name;
  }
  return nb::tuple(ordered);
}

}  // namespace

void bind_constants(nb::module_& module) {
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_NODE_RANKS") = kMaxNodeRanks;
  module.attr("MAX_TOPK") = kMaxTopk;
  module.attr("MAX_EXPERTS") = kMaxExperts;
  module.attr("MAX_HIDDEN") = kMaxHidden;
  module.attr("MAX_SLOT_TOKENS") = kMaxSlotTokens;

  nb::list dtypes;
  for (int code = 0; code <= static_cast<int>(DType::kUInt8); ++code)
    dtypes.append(name_of(static_cast<DType>(code)));
  module.attr("DTYPE_NAMES") = nb::tuple(dtypes);
  module.attr("LAYOUTS") = names_by_value<Layout>({{Layout::kExpert, "expert"},
                                                   {Layout::kRank, "rank"},
                                                   {Layout::kPadded, "padded"},
                                                   {Layout::kSource, "source"}});
  module.attr("CASTS") = names_by_value<Cast>({{Cast::kNone, nullptr},
                                               {Cast::kFp8, "fp8"},
                                               {Cast::kFp8Pow2, "fp8_pow2"},
                                               {Cast::kFp8Ue8m0, "fp8_ue8m0"},
                                               {Cast::kMxFp8, "mxfp8"},
                                               {Cast::kNvFp4, "nvfp4"}});

  nb::enum_<Gradients>(module, "Gradients", nb::is_arithmetic())
      .value("NONE", Gradients::kNone)
      .value("ROWS", Gradients::kRows)
      .value("ROWS_AND_WEIGHTS", Gradients::kRowsAndWeights);
  nb::enum_<Output>(module, "Output", nb::is_arithmetic())
      .value("ROWS", Output::kRows)
      .value("SCALES", Output::kScales)
      .value("TOPK_IDS", Output::kTopkIds)
      .value("TOPK_WEIGHTS", Output::kTopkWeights)
      .value("SUMMARY", Output::kSummary)
      .value("SENT", Output::kSent)
      .value("RECEIVED", Output::kReceived)
      .value("ROW_TOKENS", Output::kRowTokens)
      .value("ARRIVALS", Output::kArrivals);
}

}  // namespace ferry
