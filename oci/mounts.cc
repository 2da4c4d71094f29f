// Judges a container's mounts by the file systems that they bring in, however they are spelt.
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <array>
#include <optional>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/log.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "control/state_folders.h"
#include "host/mounts.h"
#include "oci/spec.h"
#include "oci/spec_fields.h"

namespace rdmashim::oci {
namespace {

using host::Mount;
using nlohmann::json;
using Mounts = std::vector<Mount>;

// A write to these sets up a device, moves a process out of its device cgroup, or names a program
// for the kernel to run outside the container.
constexpr auto kControlTypes = std::to_array<std::string_view>(
    {"sysfs", "proc", "cgroup", "cgroup2", "debugfs", "tracefs", "configfs", "binfmt_misc"});

constexpr const char* kSiteFolder = "/etc/rdmashim";

// One node of the host's /dev is a different matter from the folder, where nodes can be replaced.
bool Controls(const Mount& part) {
  return std::ranges::count(kControlTypes, part.type) != 0 ||
         (part.type == "devtmpfs" && part.root == "/");
}

// If `path` is `from` or lies below it, the same place below `to`.
std::optional<std::string> Moved(const std::string& path, const std::string& from,
                                 const std::string& to) {
  if (from != "/" && !IsWithin(path, from)) return std::nullopt;
  return Normal(absl::StrCat(to, "/", path.substr(from.size())));
}

// The file system that a path of the host leads to, with the path within that as its root. One
// that has been mounted over is told from the visible one by its device; btrfs hides that.
std::optional<Mount> Locate(const Mounts& host, const std::string& given) {
  const std::string path = Canonical(given);
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  const std::string device = absl::StrCat(major(status.st_dev), ":", minor(status.st_dev));
  const auto rank = [&](const Mount& mount) {
    return std::pair(mount.device == device, mount.point.native().size());
  };
  const Mount* best = nullptr;
  for (const Mount& mount : host) {
    if (Moved(path, mount.point, "/") && (best == nullptr || rank(mount) >= rank(*best)))
      best = &mount;
  }
  if (best == nullptr) return std::nullopt;
  return Mount{best->device, Moved(path, best->point, best->root).value_or("/"), path, best->type,
               ""};
}

// What a mount brings in, with the container's paths as points. The first is the mount's own top.
Mounts PartsOf(const Mounts& host, const json& mount) {
  const std::string destination = Normal(Text(mount, "destination"));
  if (!IsBind(mount)) return {{"", "/", destination, Text(mount, "type"), ""}};
  const std::optional<Mount> top = Locate(host, Text(mount, "source"));
  if (!top) return {};  // the runtime will say so
  Mounts parts = {*top};
  parts[0].point = destination;
  for (Mount below : HasOption(mount, "rbind") ? host : Mounts()) {
    const std::optional<std::string> point = Moved(below.point, top->point, destination);
    if (!point || below.point == top->point) continue;
    below.point = *point;
    parts.push_back(std::move(below));
  }
  return parts;
}

// Every mount of sysfs has the same devices, though each network namespace has its own mount.
bool IsSameFileSystem(const Mount& one, const Mount& other) {
  return one.device == other.device || (one.type == "sysfs" && other.type == "sysfs");
}

bool LiesIn(const Mount& part, const Mount& folder) {
  return IsSameFileSystem(part, folder) && Moved(part.root, folder.root, "/");
}

// Where the container would see `folder`.
std::vector<std::string> PlacesOf(const Mount& folder, const Mounts& parts) {
  std::vector<std::string> places;
  for (const Mount& part : parts) {
    if (!IsSameFileSystem(part, folder)) continue;
    if (const auto place = Moved(folder.root, part.root, part.point)) {
      places.push_back(*place);
    } else if (LiesIn(part, folder)) {
      places.push_back(part.point);
    }
  }
  return places;
}

// "ro" does not reach the mounts below a recursive bind's source, and "rro" does.
void MakeReadOnly(json& mount, bool recursively) {
  auto options = Field<std::vector<std::string>>(mount, "options", {});
  std::erase_if(options, [](const std::string& one) { return one == "rw" || one == "rrw"; });
  if (!HasOption(mount, "ro")) options.emplace_back("ro");
  if (recursively && !HasOption(mount, "rro")) options.emplace_back("rro");
  mount["options"] = options;
}

// Unless a mount is private, what the runtime lays over it could spread to the host, and what the
// host mounts later would arrive unjudged. The container can bring that about through an automount.
void MakePrivate(json& mount) {
  auto options = Field<std::vector<std::string>>(mount, "options", {});
  const auto propagates = [](const std::string& one) {
    return one.ends_with("shared") || one.ends_with("slave");
  };
  if (std::erase_if(options, propagates) != 0) {
    Log(LogLevel::kWarn, absl::StrCat("the container's ", Printable(Text(mount, "destination")),
                                      " does not follow the host's mounts, as rdmashim guards a "
                                      "part of it; mount it with rprivate"));
  }
  std::erase(options, "rprivate");
  options.emplace_back("rprivate");
  mount["options"] = options;
}

absl::Status RefuseMount(const json& mount, const std::string& why) {
  return Refuse(absl::StrCat("its mount at ", Printable(Text(mount, "destination")), " ", why));
}

absl::Status GuardWrites(json& mount, const Mounts& parts, bool is_site_file) {
  const Mount& top = parts[0];
  const auto below = std::find_if(parts.begin() + 1, parts.end(), Controls);
  const bool controls = Controls(top) || is_site_file;
  if (!controls && below == parts.end()) return absl::OkStatus();
  if (!IsReadOnly(mount)) {
    // A cgroup is mounted in order to be written, so the container would not work with it
    // read-only.
    if (top.type.starts_with("cgroup")) {
      return RefuseMount(mount, "would let it leave its device cgroup; make that read-only");
    }
    if (!controls) {
      return RefuseMount(mount, absl::StrCat("would let it write to the host's ", below->type,
                                             " at ", Printable(below->point),
                                             "; make that read-only, or mount a smaller folder"));
    }
    Log(top.point == "/sys" ? LogLevel::kInfo : LogLevel::kWarn,
        absl::StrCat("the container gets ", Printable(top.point),
                     " read-only, as it has the host's ", is_site_file ? "policies" : top.type,
                     "; mount it with ro"));
  }
  MakeReadOnly(mount, below != parts.end());
  return absl::OkStatus();
}

// The runtime binds the image with all that is mounted in it, and takes no options for that.
absl::Status CheckImageMounts(const Mounts& host, const json& spec) {
  const json image = {{"source", Text(Field(spec, "root", json::object()), "path")},
                      {"options", json::array({"rbind"})}};
  for (const Mount& part : PartsOf(host, image)) {
    const auto covers = [&](const json& mount) {
      return IsWithin(part.point.native(), Normal(Text(mount, "destination")));
    };
    if (Controls(part) && std::ranges::none_of(Field(spec, "mounts", json::array_t()), covers)) {
      return Refuse(absl::StrCat("its root folder has the host's ", part.type, " at ",
                                 Printable(part.point), "; unmount that"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status OciSpec::GuardMounts(const std::vector<std::string>& hidden_folders) {
  const Mounts host = host::ReadMounts();
  if (host.empty()) return Refuse("/proc/self/mountinfo cannot be read; mount /proc");
  RETURN_IF_ERROR(CheckImageMounts(host, json_));
  // A read-only mount does not stop a connection to a broker's socket.
  Mounts masked;
  if (const auto state = Locate(host, control::kStateRoot)) masked.push_back(*state);
  for (const std::string& folder : hidden_folders) {
    masked.push_back({"", Moved(folder, "/sys", "/").value_or(folder), folder, "sysfs", ""});
  }
  const std::optional<Mount> site = Locate(host, kSiteFolder);

  for (Json& mount : json_["mounts"]) {
    const Mounts parts = PartsOf(host, mount);
    if (parts.empty()) continue;
    const Mount& top = parts[0];
    const bool is_own = (top.type == "proc" && top.point == "/proc") ||
                        (top.type.starts_with("cgroup") && HasOwnNamespace("cgroup"));
    if (is_own && !IsBind(mount)) continue;
    RETURN_IF_ERROR(GuardWrites(mount, parts, site && LiesIn(top, *site)));
    bool is_guarded = Controls(top);
    const auto guard = [&](const char* list, const std::string& place) {
      json_["linux"][list].push_back(place);
      is_guarded = true;
    };
    // A runtime that does not know "rro" ignores it.
    for (const Mount& part : std::span(parts).subspan(1)) {
      if (Controls(part)) guard("readonlyPaths", part.point);
    }
    for (const Mount& folder : masked) {
      if (LiesIn(top, folder)) {
        return RefuseMount(mount, absl::StrCat("has a part of ", folder.point.native(),
                                               ", which is hidden from it; remove that mount"));
      }
      for (const std::string& place : PlacesOf(folder, parts)) guard("maskedPaths", place);
    }
    if (site && !LiesIn(top, *site)) {
      for (const std::string& place : PlacesOf(*site, parts)) guard("readonlyPaths", place);
    }
    if (is_guarded && IsBind(mount)) MakePrivate(mount);
  }
  return absl::OkStatus();
}

bool OciSpec::MountsHostProcesses() const {
  const Mounts host = host::ReadMounts();
  const auto shows_processes = [](const Mount& part) {
    return part.type == "proc" && (part.root == "/" || absl::ascii_isdigit(part.root.native()[1]));
  };
  return std::ranges::any_of(List("/mounts"), [&](const Json& mount) {
    return IsBind(mount) && std::ranges::any_of(PartsOf(host, mount), shows_processes);
  });
}

}  // namespace rdmashim::oci
