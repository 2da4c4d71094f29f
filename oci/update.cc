#include "oci/update.h"

#include <sys/mman.h>

#include <iostream>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status_macros.h"
#include "oci/bundle.h"
#include "oci/spec.h"
#include "oci/spec_fields.h"
#include "oci/state.h"
#include "oci/strict_json.h"

namespace rdmashim::oci {
namespace {

using nlohmann::json;

// Engines differ in how they write "any".
auto RulesIn(const json& list) {
  std::set<std::tuple<bool, std::string, int64_t, int64_t, std::string>> rules;
  for (const json& rule : list) {
    rules.emplace(Field(rule, "allow", false), Text(rule, "type") == "a" ? "" : Text(rule, "type"),
                  Field<int64_t>(rule, "major", -1), Field<int64_t>(rule, "minor", -1),
                  Text(rule, "access"));
  }
  return rules;
}

// A container that an earlier release began has no record of its rules.
absl::Status CheckSameRules(const json& rules, const std::string& folder) {
  const absl::StatusOr<std::string> record = ReadWholeFile(DeviceRulesIn(folder));
  if (!record.ok()) return absl::OkStatus();
  const auto first = RulesIn(json::parse(*record));
  const auto now = RulesIn(rules);
  if (!std::ranges::includes(first, now)) {
    return absl::FailedPreconditionError(
        "cannot change the device rules of a confined container; start it again with the new ones");
  }
  // A missing rule is no error, as an engine does not know of those that NVIDIA's runtime added.
  if (first != now) {
    Log(LogLevel::kWarn,
        "the container keeps the device rules that this update leaves out; to take a device away, "
        "use `rdmashim apply`");
  }
  return absl::OkStatus();
}

absl::Status CheckGivesNoNode(const json& rules, const RuntimeLine& line) {
  const Host host = ReadHost();
  const json wanted = {{"linux", {{"resources", {{"devices", rules}}}}}};
  const auto has_devices = [&](const std::string& text, const std::string& bundle) {
    const absl::StatusOr<OciSpec> spec = OciSpec::Parse(text, bundle);
    return spec.ok() && spec->HasDevices(host);
  };
  if (!has_devices(wanted.dump(), "/")) return absl::OkStatus();
  // A container that has nodes already was not started through this wrapper.
  const std::string bundle = BundleOf(line, line.id()).value_or("");
  if (!bundle.empty() && has_devices(ReadWholeFile(bundle + "/config.json").value_or("{}"), bundle))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      "cannot give an RDMA or NVIDIA node to a running container, which would use it unconfined; "
      "start it again with that node");
}

absl::StatusOr<json> EditedResources(const std::string& text, const RuntimeLine& line,
                                     const std::string& folder) {
  absl::StatusOr<json> resources = ParseStrictly(text);
  if (!resources.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot read the resources: ", resources.status().message()));
  }
  if (const json rules = Field(*resources, "devices", json::array_t()); !rules.empty()) {
    RETURN_IF_ERROR(folder.empty() ? CheckGivesNoNode(rules, line) : CheckSameRules(rules, folder));
  }
  if (!folder.empty()) resources->erase("devices");
  return resources;
}

}  // namespace

absl::Status PrepareUpdate(RuntimeLine& line, const std::string& folder, UniqueFd& copy) {
  // No other option carries device rules.
  const std::string file = line.Last("resources");
  if (file.empty()) return absl::OkStatus();
  // An engine's stdin may be a socket, which /dev/stdin does not open.
  ASSIGN_OR_RETURN(const std::string text, file == "-"
                                               ? std::string(std::istreambuf_iterator(std::cin), {})
                                               : ReadWholeFile(file));
  try {
    ASSIGN_OR_RETURN(const json resources, EditedResources(text, line, folder));
    copy = UniqueFd(memfd_create("resources", 0));
    if (!copy || !WriteAll(copy.get(), resources.dump()))
      return absl::ErrnoToStatus(errno, "cannot copy the resources");
  } catch (const json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("cannot read the resources: ", error.what()));
  }
  line.Set("resources", absl::StrCat("/proc/self/fd/", copy.get()));
  return absl::OkStatus();
}

}  // namespace rdmashim::oci
