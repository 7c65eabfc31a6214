// Attaches to NVTX as a profiler does, and prints the domains and ranges that it is shown.

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <iostream>

namespace {

nvtxDomainHandle_t create_domain(const char* name) {
  static char domain = 0;
  std::cout << name << ": ";
  return reinterpret_cast<nvtxDomainHandle_t>(&domain);
}

int push(nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* range) {
  std::cout << '<' << range->message.ascii;
  return 0;
}

int pop(nvtxDomainHandle_t /*domain*/) {
  std::cout << '>' << std::flush;
  return 0;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): NVTX looks for this name
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_of) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(table_of(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainCreateA] = reinterpret_cast<NvtxFunctionPointer>(create_domain);
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
