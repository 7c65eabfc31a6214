#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ferry/inspection.h"
#include "ferry/system.h"
#include "module.h"

namespace nb = nanobind;

namespace ferry {
namespace {

void bind_system(nb::module_& module) {
  nb::class_<GpuInfo>(module, "GpuInfo")
      .def_ro("name", &GpuInfo::name)
      .def_ro("uuid", &GpuInfo::uuid)
      .def_ro("major", &GpuInfo::major)
      .def_ro("minor", &GpuInfo::minor)
      .def_ro("sms", &GpuInfo::sms)
      .def_ro("memory_bytes", &GpuInfo::memory_bytes)
      .def_ro("problem", &GpuInfo::problem)
      .def_ro("unreachable", &GpuInfo::unreachable);
  nb::class_<CudaInfo>(module, "CudaInfo")
      .def_ro("architectures", &CudaInfo::architectures)
      .def_ro("link_model_nanoseconds", &CudaInfo::link_model_nanoseconds)
      .def_ro("problem", &CudaInfo::problem)
      .def_ro("driver_version", &CudaInfo::driver_version)
      .def_ro("runtime_version", &CudaInfo::runtime_version)
      .def_ro("gpus", &CudaInfo::gpus);
  nb::class_<UcxInfo>(module, "UcxInfo")
      .def_ro("version", &UcxInfo::version)
      .def_ro("path", &UcxInfo::path)
      .def_ro("problem", &UcxInfo::problem)
      .def_ro("verbs_problem", &UcxInfo::verbs_problem)
      .def_ro("gpudirect_problem", &UcxInfo::gpudirect_problem);
  nb::class_<NicInfo>(module, "NicInfo")
      .def_ro("name", &NicInfo::name)
      .def_ro("reason", &NicInfo::reason)
      .def_ro("is_rdma", &NicInfo::is_rdma)
      .def_ro("problem", &NicInfo::problem);
  module.def("reserve_standard_streams", &reserve_standard_streams);
  module.def("ucx_info", &ucx_info);
  module.def("set_spare_ucx", &set_spare_ucx);
  module.def("nic_for", &nic_for);
  module.def("cores_across_nodes", &cores_across_nodes);
  module.def("cuda_info", &cuda_info);
  module.def("cpu_instruction_set", &cpu_instruction_set);
  module.def("most_sms", &most_sms);
  module.def("version", &version);
}

// Plain values, which are the JSON of `ferry status` as they are.
template <class Item, class Convert>
nb::list list_of(const std::vector<Item>& items, Convert convert) {
  nb::list result;
  for (const Item& item : items) result.append(convert(item));
  return result;
}

template <class Event>
nb::dict event_of(const Event& event) {
  nb::dict result;
  result["number"] = event.number;
  result["name"] = event.name;
  result["begin"] = event.begin;
  result["end"] = event.end;
  if constexpr (std::is_same_v<Event, CallEvent>) {
    result["details"] = event.details;
    result["error"] = event.error;
  } else {
    result["outcome"] = event.outcome;
  }
  return result;
}

nb::dict rank_of(const RankReport& report) {
  nb::dict result;
  result["rank"] = report.rank;
  result["pid"] = report.pid;
  result["host"] = report.host;
  result["device"] = report.device;
  result["state"] = report.state;
  result["finished"] = report.finished;
  result["waiting_in"] = report.waiting_in;
  result["waiting_step"] = report.waiting_step;
  result["gated"] = report.gated;
  result["waits_for"] = report.waits_for;
  result["calls"] = list_of(report.calls, event_of<CallEvent>);
  result["steps"] = list_of(report.steps, event_of<StepEvent>);
  return result;
}

nb::dict exchange_of(const ExchangeReport& report) {
  nb::dict result;
  result["name"] = report.name;
  result["size"] = report.size;
  result["ranks"] = list_of(report.ranks, rank_of);
  return result;
}

}  // namespace

void bind_reports(nb::module_& module) {
  bind_system(module);
  module.def("inspect_exchanges", [](int pid) { return list_of(inspect_exchanges(pid), exchange_of); });
}

}  // namespace ferry
