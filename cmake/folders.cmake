# The layout. Each folder is one static library, and may include only itself and what it USES.
# `./dev lint` reads these rows to check that; docs/architecture.md says what each folder is for.
#
# ALLOCATION_FREE names the files, without .h or .cc, that libshim and Slurm's modules may use. They
# are compiled without the C++ runtime, and may include only each other.

add_folder(base
  ALLOCATION_FREE capabilities exit_status fd_passing fingerprint limits log_level path proc_folder
                  program result signals spawn subreaper unique_fd unix_socket)
add_folder(protocol
  ALLOCATION_FREE call gpu_helper handshake mailbox netlink_socket window)
add_folder(verbs
  ALLOCATION_FREE abi address builder cm_table core_table describe firmware layout legacy request
                  rows schema table text vendor_ids vendor_table)
add_folder(nvidia
  ALLOCATION_FREE abi escapes ioctl_table rows strict_table)
add_folder(dmabuf USES base nvidia
  ALLOCATION_FREE abi)
add_folder(host USES base nvidia)
add_folder(policy USES base verbs nvidia
  ALLOCATION_FREE key_row keys need rules words)
add_folder(sysfs_overlay USES base host
  ALLOCATION_FREE name_filter view)
add_folder(sandbox USES base protocol host verbs nvidia
  ALLOCATION_FREE enter)
add_folder(grant USES host policy sysfs_overlay)
add_folder(audit USES base policy)

add_folder(broker/ledger USES_ALL_ABOVE)
add_folder(broker/connections USES_ALL_ABOVE)
add_folder(broker/core USES_ALL_ABOVE)
add_folder(broker/stages USES_ALL_ABOVE)
add_folder(broker/serve USES_ALL_ABOVE)
add_folder(broker USES_ALL_ABOVE)
add_folder(oci USES_ALL_ABOVE)
add_folder(slurm USES_ALL_ABOVE
  ALLOCATION_FREE messages pam_main spank_main step task)
add_folder(cli USES_ALL_ABOVE)
