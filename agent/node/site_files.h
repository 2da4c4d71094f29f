// Checks a set of files for /etc/rdmashim, and writes them there only if all are good.
#pragma once

#include <map>
#include <string>

#include "agent/node/changes.h"

namespace rdmashim::agent {

// Texts by their paths in the site's folder, such as "tenants/namespace/physics.toml".
using SiteTexts = std::map<std::string, std::string>;

// The value in a file such as `runtime`, as ReadSiteSetting will read it.
std::string SettingIn(const std::string& text);

// What can be told without a node. An error names the file as it would be in /etc/rdmashim.
// `own_hosts` is the node's own hosts file. If that is empty, and the set has none either, the
// names of peers go unchecked.
absl::Status CheckSiteFiles(const SiteTexts& files, const std::string& own_hosts = "");

// The ceiling's audit.file if that is a file of the node's, and otherwise empty.
std::string LogOfCeiling(const std::string& text);

// Whether a policy in that folder, or below it, names peers by their owners.
bool NamesOwnersIn(const std::string& folder);

// Makes these the agent's files in `folder`. Others' files stay, and it is an error if one is in
// the way. Before the first change, it sets kUnappliedFlag.
absl::Status WriteSiteFiles(const SiteTexts& files, const std::string& folder, Changes& changes);

// In it, the installer of release 0.3 listed the files that it had copied from the ConfigMap.
inline constexpr const char* kEarlierInstallersList = "/.from-configmap";

inline constexpr const char* kUnappliedFlag = "policies not yet applied";
inline constexpr const char* kHasSiteFilesFlag = "policies written";

}  // namespace rdmashim::agent
