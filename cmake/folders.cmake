# The layout. Each folder is one static library, and may include only itself and what it USES.
# `./dev lint` reads these rows to check that; docs/architecture.md says what each folder is for.
#
# ALLOCATION_FREE names the files, without .h or .cc, that libshim and Slurm's modules may use. They
# are compiled without the C++ runtime, and may include only each other.

add_folder(base
  ALLOCATION_FREE capabilities exit_status fd_passing fields fingerprint limits log_level path proc_folder
                  program result signals spawn spin subreaper text unique_fd unix_socket)
add_folder(protocol USES base
  ALLOCATION_FREE answers call gpu_helper handshake mailbox netlink_socket window)
add_folder(verbs USES base
  ALLOCATION_FREE abi address builder cm_table core_table describe firmware layout legacy request
                  rows schema table vendor_ids vendor_table)
add_folder(nvidia USES base
  ALLOCATION_FREE abi escapes ioctl_table rows strict_table)
add_folder(dmabuf USES base nvidia
  ALLOCATION_FREE abi)
add_folder(host USES base nvidia)
add_folder(policy USES base verbs nvidia
  ALLOCATION_FREE key_row keys need rules words)
add_folder(sysfs_overlay USES base host
  ALLOCATION_FREE name_filter view)
add_folder(confine USES base protocol verbs nvidia host
  ALLOCATION_FREE enter)
add_folder(grant USES base host policy sysfs_overlay)
add_folder(engines USES base policy)
add_folder(audit USES base policy)
add_folder(control USES base protocol verbs host policy confine
  ALLOCATION_FREE job_build join launch wire)
add_folder(relay USES base policy control)
add_folder(diagnose USES base control)
add_folder(tenancy USES base verbs host policy control)

add_folder(broker/peers USES base verbs host policy control tenancy)
add_folder(broker/notify USES base protocol host confine)
add_folder(broker/rdma/uverbs USES base protocol verbs)
add_folder(broker/rdma/ledger USES base verbs policy broker/notify broker/rdma/uverbs)
add_folder(broker/rdma/objects USES base protocol verbs host policy grant audit control diagnose tenancy
       broker/peers broker/notify broker/rdma/ledger broker/rdma/uverbs)
add_folder(broker/session USES base protocol host confine audit control broker/notify
       broker/rdma/objects)
add_folder(broker/stages USES base protocol verbs nvidia policy confine grant audit control
       broker/peers broker/rdma/ledger broker/rdma/objects broker/session)
add_folder(broker/rdma USES base protocol verbs host policy sysfs_overlay confine control tenancy broker/notify
       broker/rdma/ledger broker/rdma/objects broker/session broker/stages)
add_folder(broker/nvidia USES base protocol nvidia dmabuf policy confine grant broker/session
       broker/stages)
add_folder(broker/serve USES base protocol host confine grant broker/notify broker/rdma/ledger
       broker/session broker/stages broker/nvidia)
add_folder(broker/state USES base protocol host policy sysfs_overlay confine grant audit control diagnose tenancy broker/rdma/ledger
       broker/rdma/objects broker/session broker/stages broker/rdma broker/serve)
add_folder(broker/dispatch USES base protocol host broker/notify broker/session broker/rdma broker/nvidia broker/serve
       broker/state)
add_folder(broker/admin USES base protocol host policy confine grant audit control diagnose broker/notify
       broker/rdma/objects broker/session broker/rdma broker/state broker/dispatch)
add_folder(broker USES base host policy confine grant control broker/stages broker/state
       broker/admin)

add_folder(oci USES base host policy confine grant audit control tenancy broker/session broker/state broker)
add_folder(slurm USES base host policy confine control tenancy broker/state broker
  ALLOCATION_FREE job_folder pam_main spank_main step task)
add_folder(cli USES base protocol verbs nvidia host policy confine grant engines audit control diagnose relay tenancy
       broker/rdma/uverbs broker/session broker/state broker oci slurm)

add_folder(agent/core USES base policy control)
add_folder(agent/link USES base agent/core)
add_folder(agent/peering USES base host policy control tenancy agent/core)
add_folder(agent/slurm USES base policy control agent/core)
add_folder(agent/service USES base control agent/core agent/link agent/peering agent/slurm
       agent/relay)
add_folder(agent/leases USES base policy control agent/core)
add_folder(agent/node USES base policy engines audit control)
add_folder(agent/kubernetes USES base policy control relay agent/leases agent/node)
add_folder(agent/relay USES base policy control relay agent/core agent/kubernetes)
add_folder(agent/https USES base relay agent/leases agent/kubernetes agent/relay)
add_folder(agent USES base control agent/peering agent/service agent/leases agent/node agent/kubernetes
       agent/relay agent/https)
