#pragma once

#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#include <memory>
#include <string>

#include "transport/net/nic.h"

namespace ferry {

struct DirectMemory;

// UCX's functions, looked up when a group first spans nodes. The library stays loaded.
struct Ucx {
  void* library;
  std::string path;

// NOLINTBEGIN(bugprone-macro-parentheses): `member` is being declared
#define FERRY_UCX_CALL(member, name) \
  decltype(&(name)) member = reinterpret_cast<decltype(&(name))>(find(#name))
  // NOLINTEND(bugprone-macro-parentheses)
  FERRY_UCX_CALL(version, ucp_get_version_string);
  FERRY_UCX_CALL(version_numbers, ucp_get_version);
  FERRY_UCX_CALL(status_string, ucs_status_string);
  FERRY_UCX_CALL(config_read, ucp_config_read);
  FERRY_UCX_CALL(config_modify, ucp_config_modify);
  FERRY_UCX_CALL(config_release, ucp_config_release);
  FERRY_UCX_CALL(init_version, ucp_init_version);
  FERRY_UCX_CALL(cleanup, ucp_cleanup);
  FERRY_UCX_CALL(worker_create, ucp_worker_create);
  FERRY_UCX_CALL(worker_destroy, ucp_worker_destroy);
  FERRY_UCX_CALL(worker_get_address, ucp_worker_get_address);
  FERRY_UCX_CALL(worker_release_address, ucp_worker_release_address);
  FERRY_UCX_CALL(worker_set_am_recv_handler, ucp_worker_set_am_recv_handler);
  FERRY_UCX_CALL(worker_get_efd, ucp_worker_get_efd);
  FERRY_UCX_CALL(worker_progress, ucp_worker_progress);
  FERRY_UCX_CALL(worker_arm, ucp_worker_arm);
  FERRY_UCX_CALL(worker_signal, ucp_worker_signal);
  FERRY_UCX_CALL(ep_create, ucp_ep_create);
  FERRY_UCX_CALL(ep_close_nbx, ucp_ep_close_nbx);
  FERRY_UCX_CALL(am_send_nbx, ucp_am_send_nbx);
  FERRY_UCX_CALL(request_check_status, ucp_request_check_status);
  FERRY_UCX_CALL(request_free, ucp_request_free);
  FERRY_UCX_CALL(context_query, ucp_context_query);
  FERRY_UCX_CALL(context_print_info, ucp_context_print_info);
  FERRY_UCX_CALL(mem_map, ucp_mem_map);
  FERRY_UCX_CALL(mem_unmap, ucp_mem_unmap);
  FERRY_UCX_CALL(rkey_pack, ucp_rkey_pack);
  FERRY_UCX_CALL(rkey_buffer_release, ucp_rkey_buffer_release);
  FERRY_UCX_CALL(ep_rkey_unpack, ucp_ep_rkey_unpack);
  FERRY_UCX_CALL(rkey_destroy, ucp_rkey_destroy);
  FERRY_UCX_CALL(put_nbx, ucp_put_nbx);
  FERRY_UCX_CALL(get_nbx, ucp_get_nbx);
  FERRY_UCX_CALL(ep_flush_nbx, ucp_ep_flush_nbx);
  FERRY_UCX_CALL(query_components, uct_query_components);
  FERRY_UCX_CALL(component_query, uct_component_query);
  FERRY_UCX_CALL(release_component_list, uct_release_component_list);
#undef FERRY_UCX_CALL

  // These throw `ResourceError`.
  explicit Ucx(bool may_be_unsafe);
  static const Ucx& load();
  [[nodiscard]] void* find(const char* name) const;
  void check(ucs_status_t status, const std::string& action) const;
  void check_use_of(const Nic& nic, ucs_status_t status) const;  // `UnusableNic`

  // Each endpoint has its own, so that none is freed twice, and because UCX 1.13 keeps 2.6 MB of every worker
  // until its context ends.
  [[nodiscard]] std::shared_ptr<ucp_context> open(const Nic& nic, const DirectMemory* direct) const;
};

}  // namespace ferry
