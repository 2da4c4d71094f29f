// Every subcommand and option of runc and crun, as far as they can touch a container's guards.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace rdmashim::oci {

// What rdmashim-runtime does with a subcommand.
enum class Treatment : uint8_t {
  kPass,  // it changes no guard, whatever its options
  kCreate,
  kExec,
  kUpdate,
  kDelete,
  kRefuse,  // for a confined container
};

struct Subcommand {
  std::string_view name;
  Treatment treatment;
  std::string_view refusal{};
};

inline constexpr Subcommand kUnknownSubcommand = {
    "", Treatment::kRefuse, "rdmashim does not know what that changes; upgrade rdmashim"};

inline constexpr auto kSubcommands = [] {
  using enum Treatment;
  return std::to_array<Subcommand>({
      {"create", kCreate},
      {"run", kCreate},
      {"restore", kCreate},
      {"exec", kExec},
      {"update", kUpdate},
      {"delete", kDelete},
      {"checkpoint", kRefuse, "it could not be restored; save the job's own state instead"},
      {"mounts", kRefuse, "its mounts are judged as it starts; start it again with the new ones"},
      {"", kPass},
      {"events", kPass},
      {"features", kPass},
      {"help", kPass},
      {"kill", kPass},
      {"list", kPass},
      {"pause", kPass},
      {"ps", kPass},
      {"resume", kPass},
      {"spec", kPass},
      {"start", kPass},
      {"state", kPass},
  });
}();

// The options that stand at one place of the line, with spaces between them. "=" ends one that
// takes a value, and a letter before "|" is its short form.
struct OptionList {
  Treatment treatment;
  std::string_view options;
};

inline constexpr std::string_view kGlobalOptions =
    "rdmashim-policy= root= log= log-format= log-level= criu= rootless= cgroup-manager= debug "
    "systemd-cgroup h|help usage v|version V|version";

inline constexpr auto kOptionLists = std::to_array<OptionList>({
    {Treatment::kCreate,
     "b|bundle= f|config= console-socket= pidfd-socket= pid-file= preserve-fds= d|detach keep "
     "no-pivot no-new-keyring no-subreaper h|help usage "
     // Those of restore.
     "image-path= work-path= manage-cgroups-mode= empty-ns= lsm-profile= lsm-mount-context= "
     "network-lock tcp-established tcp-close ext-unix-sk shell-job file-locks auto-dedup "
     "lazy-pages"},
    {Treatment::kExec,
     "p|process= cwd= e|env= u|user= g|additional-gids= process-label= apparmor= c|cap= cgroup= "
     "console-socket= pidfd-socket= pid-file= preserve-fds= t|tty d|detach no-new-privs "
     "no-subreaper ignore-paused h|help usage"},
    {Treatment::kUpdate,
     "r|resources= blkio-weight= cpu-period= cpu-quota= cpu-burst= cpu-share= cpu-rt-period= "
     "cpu-rt-runtime= cpu-idle= cpuset-cpus= cpuset-mems= kernel-memory= kernel-memory-tcp= "
     "memory= memory-reservation= memory-swap= pids-limit= l3-cache-schema= mem-bw-schema= "
     "h|help usage"},
});

}  // namespace rdmashim::oci
