#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string>

#include "transport/net/nic.h"

namespace ferry {

struct DirectMemory;

// UCX's functions, looked up when a group first spans nodes. The library stays loaded.
struct Ucx {
  std::string path;

  decltype(&ucp_get_version_string) version;
  decltype(&ucp_get_version) version_numbers;
  decltype(&ucs_status_string) status_string;
  decltype(&ucp_config_read) config_read;
  decltype(&ucp_config_modify) config_modify;
  decltype(&ucp_config_release) config_release;
  decltype(&ucp_init_version) init_version;
  decltype(&ucp_cleanup) cleanup;
  decltype(&ucp_worker_create) worker_create;
  decltype(&ucp_worker_destroy) worker_destroy;
  decltype(&ucp_worker_get_address) worker_get_address;
  decltype(&ucp_worker_release_address) worker_release_address;
  decltype(&ucp_worker_set_am_recv_handler) worker_set_am_recv_handler;
  decltype(&ucp_worker_get_efd) worker_get_efd;
  decltype(&ucp_worker_progress) worker_progress;
  decltype(&ucp_worker_arm) worker_arm;
  decltype(&ucp_worker_signal) worker_signal;
  decltype(&ucp_ep_create) ep_create;
  decltype(&ucp_ep_close_nbx) ep_close_nbx;
  decltype(&ucp_am_send_nbx) am_send_nbx;
  decltype(&ucp_request_check_status) request_check_status;
  decltype(&ucp_request_free) request_free;
  decltype(&ucp_context_query) context_query;
  decltype(&ucp_mem_map) mem_map;
  decltype(&ucp_mem_unmap) mem_unmap;
  decltype(&ucp_rkey_pack) rkey_pack;
  decltype(&ucp_rkey_buffer_release) rkey_buffer_release;
  decltype(&ucp_ep_rkey_unpack) ep_rkey_unpack;
  decltype(&ucp_rkey_destroy) rkey_destroy;
  decltype(&ucp_put_nbx) put_nbx;
  decltype(&ucp_get_nbx) get_nbx;
  decltype(&ucp_ep_flush_nbx) ep_flush_nbx;

  // These throw `ResourceError`.
  static const Ucx& load();
  void check(ucs_status_t status, const std::string& action) const;

  // Each endpoint has its own, so that none is freed twice, and because UCX 1.13 keeps 2.6 MB of every worker
  // until its context ends.
  [[nodiscard]] std::shared_ptr<ucp_context> open(const Nic& nic, const DirectMemory* direct) const;
};

}  // namespace ferry
