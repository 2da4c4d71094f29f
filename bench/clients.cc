// The start-up of the libraries that jobs use. One process opens the library, and has it make
// connections to itself. It prints the seconds that this took.
//
//   clients nccl COUNT LIBRARY OFFSET    see tests/programs/nccl_transport.h
//   clients ucx COUNT
//   clients libfabric COUNT ADDRESS
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <sched.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <iostream>
#include <string_view>

#include "tests/programs/nccl_transport.h"

namespace {

void Check(bool worked, const char* what) {
  if (worked) return;
  std::cerr << "clients: " << what << " failed\n";
  _exit(1);
}

void ConnectByNccl(const nccl::Transport& net, long count) {
  void* context = nullptr;
  int traffic_class = -1;
  Check(net.init(&context, 0, &traffic_class, nullptr, nullptr) == 0, "NCCL's init");
  for (long made = 0; made < count; ++made) {
    nccl::Handle handle{};
    void* listener = nullptr;
    Check(net.listen(context, 0, handle.data(), &listener) == 0, "NCCL's listen");
    void* sender = nullptr;
    void* receiver = nullptr;
    for (void* offload = nullptr; sender == nullptr || receiver == nullptr;) {
      if (sender == nullptr)
        Check(net.connect(context, 0, handle.data(), &sender, &offload) == 0, "NCCL's connect");
      if (receiver == nullptr)
        Check(net.accept(listener, &receiver, &offload) == 0, "NCCL's accept");
    }
  }
}

void ConnectByUcx(long count) {
  ucp_params_t features{};
  features.field_mask = UCP_PARAM_FIELD_FEATURES;
  features.features = UCP_FEATURE_TAG;
  ucp_context_h context = nullptr;
  const ucp_worker_params_t defaults{};
  ucp_worker_h near = nullptr;
  ucp_worker_h far = nullptr;
  ucp_address_t* address = nullptr;
  size_t size = 0;
  Check(ucp_init(&features, nullptr, &context) == UCS_OK &&
            ucp_worker_create(context, &defaults, &near) == UCS_OK &&
            ucp_worker_create(context, &defaults, &far) == UCS_OK &&
            ucp_worker_get_address(far, &address, &size) == UCS_OK,
        "starting UCX");
  for (long made = 0; made < count; ++made) {
    ucp_ep_params_t to{};
    to.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    to.address = address;
    ucp_ep_h endpoint = nullptr;
    Check(ucp_ep_create(near, &to, &endpoint) == UCS_OK, "ucp_ep_create");
    // A flush ends once both ends are wired up.
    const ucp_request_param_t plain{};
    void* const request = ucp_ep_flush_nbx(endpoint, &plain);
    Check(!UCS_PTR_IS_ERR(request), "ucp_ep_flush_nbx");
    if (request == nullptr) continue;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) {
      if (ucp_worker_progress(near) + ucp_worker_progress(far) == 0) sched_yield();
    }
    Check(ucp_request_check_status(request) == UCS_OK, "UCX's wire-up");
    ucp_request_free(request);
  }
}

class Fabric {
 public:
  explicit Fabric(const char* address) {
    fi_info* const hints = fi_allocinfo();
    hints->ep_attr->type = FI_EP_MSG;
    hints->caps = FI_MSG;
    hints->mode = FI_RX_CQ_DATA;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->fabric_attr->prov_name = strdup("verbs");
    constexpr uint32_t kVersion = FI_VERSION(1, 15);
    fi_info* own = nullptr;
    fid_fabric* fabric = nullptr;
    fi_eq_attr of_events{};
    of_events.wait_obj = FI_WAIT_UNSPEC;
    fi_cq_attr of_completions{};
    fid_pep* listener = nullptr;
    Check(fi_getinfo(kVersion, address, "18700", FI_SOURCE, hints, &own) == 0 &&
              fi_getinfo(kVersion, address, "18700", 0, hints, &peer_) == 0 &&
              fi_fabric(own->fabric_attr, &fabric, nullptr) == 0 &&
              fi_eq_open(fabric, &of_events, &events_, nullptr) == 0 &&
              fi_domain(fabric, peer_, &domain_, nullptr) == 0 &&
              fi_cq_open(domain_, &of_completions, &completions_, nullptr) == 0 &&
              fi_passive_ep(fabric, own, &listener, nullptr) == 0 &&
              fi_pep_bind(listener, &events_->fid, 0) == 0 && fi_listen(listener) == 0,
          "starting libfabric");
    fi_freeinfo(hints);
  }

  void Connect() const {
    Check(fi_connect(NewEndpoint(peer_), peer_->dest_addr, nullptr, 0) == 0, "fi_connect");
    Check(fi_accept(NewEndpoint(Await(FI_CONNREQ)), nullptr, 0) == 0, "fi_accept");
    for (int end = 0; end < 2; ++end) Await(FI_CONNECTED);
  }

 private:
  fid_ep* NewEndpoint(fi_info* info) const {
    fid_ep* endpoint = nullptr;
    Check(fi_endpoint(domain_, info, &endpoint, nullptr) == 0 &&
              fi_ep_bind(endpoint, &events_->fid, 0) == 0 &&
              fi_ep_bind(endpoint, &completions_->fid, FI_SEND | FI_RECV) == 0 &&
              fi_enable(endpoint) == 0,
          "making libfabric's endpoint");
    return endpoint;
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): only a request has any
  fi_info* Await(uint32_t expected) const {
    constexpr int kMilliseconds = 30'000;
    uint32_t event = 0;
    fi_eq_cm_entry entry{};
    Check(fi_eq_sread(events_, &event, &entry, sizeof entry, kMilliseconds, 0) >= 0 &&
              event == expected,
          "waiting for libfabric's event");
    return entry.info;
  }

  fi_info* peer_ = nullptr;
  fid_eq* events_ = nullptr;
  fid_domain* domain_ = nullptr;
  fid_cq* completions_ = nullptr;
};

}  // namespace

int main(int argc, char** argv) {
  const std::string_view library = argc > 2 ? argv[1] : "";
  Check(argc == (library == "nccl"        ? 5
                 : library == "libfabric" ? 4
                 : library == "ucx"       ? 3
                                          : 0),
        "reading the arguments, which are in bench/clients.cc,");
  const long count = strtol(argv[2], nullptr, 10);
  const nccl::Transport* net = library == "nccl" ? nccl::LoadTransport(argv[3], argv[4]) : nullptr;
  Check(library != "nccl" || net != nullptr, dlerror());

  const auto began = std::chrono::steady_clock::now();
  if (net != nullptr) ConnectByNccl(*net, count);
  if (library == "ucx") ConnectByUcx(count);
  if (library == "libfabric") {
    const Fabric fabric(argv[3]);
    for (long made = 0; made < count; ++made) fabric.Connect();
  }
  std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count()
            << '\n'
            << std::flush;
  _exit(0);  // the libraries would complain of all that is still open
}
