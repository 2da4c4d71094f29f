#include "oci/runtime_line.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/path.h"

namespace rdmashim::oci {
namespace {

constexpr std::string_view kPolicyOption = "rdmashim-policy";

// The options that take a value: the global ones, and those of create, run, restore and exec.
constexpr auto kTakeValue = std::to_array<std::string_view>({kPolicyOption,
                                                             "root",
                                                             "log",
                                                             "log-format",
                                                             "log-level",
                                                             "criu",
                                                             "rootless",
                                                             "cgroup-manager",
                                                             "bundle",
                                                             "b",
                                                             "config",
                                                             "console-socket",
                                                             "pidfd-socket",
                                                             "pid-file",
                                                             "preserve-fds",
                                                             "image-path",
                                                             "work-path",
                                                             "manage-cgroups-mode",
                                                             "empty-ns",
                                                             "lsm-profile",
                                                             "lsm-mount-context",
                                                             "process",
                                                             "p",
                                                             "cwd",
                                                             "env",
                                                             "e",
                                                             "user",
                                                             "u",
                                                             "additional-gids",
                                                             "g",
                                                             "process-label",
                                                             "apparmor",
                                                             "cap",
                                                             "c",
                                                             "cgroup"});

bool TakesValue(std::string_view name) { return std::ranges::count(kTakeValue, name) != 0; }
bool IsOption(const std::string& word) { return word.size() > 1 && word[0] == '-' && word != "--"; }

}  // namespace

size_t RuntimeLine::ReadOption(const Words& words, size_t at, std::vector<Option>& options) {
  const std::string& word = words[at];
  const std::string plain = word.substr(word[1] == '-' ? 2 : 1);
  const size_t equals = plain.find('=');
  Option option = {plain.substr(0, equals), "", {word}};
  if (word[1] != '-' && !TakesValue(option.name) &&
      std::string_view("bpe").find(word[1]) != std::string_view::npos && option.name.size() > 1) {
    option = {plain.substr(0, 1), plain.substr(1), {word}};  // crun's -bFOLDER
  } else if (equals != std::string::npos) {
    option.value = plain.substr(equals + 1);
  } else if (TakesValue(option.name) && at + 1 < words.size()) {
    option.value = option.words.emplace_back(words[++at]);
  }
  options.push_back(std::move(option));
  return at + 1;
}

RuntimeLine::RuntimeLine(Words words) {
  size_t at = 0;
  while (at < words.size() && IsOption(words[at])) at = ReadOption(words, at, globals_);
  for (const Option& option : globals_) {
    if (option.name == kPolicyOption) {
      policies_.push_back(option.value);
    } else {
      given_.insert(given_.end(), option.words.begin(), option.words.end());
    }
  }
  std::erase_if(globals_, [](const Option& one) { return one.name == kPolicyOption; });
  given_.insert(given_.end(), words.begin() + static_cast<ssize_t>(at), words.end());
  if (at < words.size()) subcommand_ = words[at++];
  // After an exec's id comes its command. Elsewhere options may follow the id.
  for (bool ended = false; at < words.size();) {
    if (!ended && IsOption(words[at])) {
      at = ReadOption(words, at, options_);
      continue;
    }
    if (id_.empty() && words[at] != "--") id_ = words[at];
    ended |= words[at] == "--" || subcommand_ == "exec";
    rest_.push_back(std::move(words[at++]));
  }
}

RuntimeLine::Words RuntimeLine::Values(Names names) const {
  Words values;
  for (const auto* list : {&globals_, &options_}) {
    for (const Option& option : *list) {
      if (std::ranges::count(names, option.name) != 0) values.push_back(option.value);
    }
  }
  return values;
}

std::string RuntimeLine::Last(Names names, const std::string& absent) const {
  const Words values = Values(names);
  return values.empty() ? absent : values.back();
}

void RuntimeLine::Remove(Names names) {
  std::erase_if(options_,
                [&](const Option& one) { return std::ranges::count(names, one.name) != 0; });
}

void RuntimeLine::Add(const std::string& name, const std::string& value) {
  options_.push_back({name, value, {"--" + name, value}});
}

RuntimeLine::Words RuntimeLine::Command(const Words& instead) const {
  Words words = {RealRuntime()};
  for (const Option& option : globals_) {
    words.insert(words.end(), option.words.begin(), option.words.end());
  }
  words.insert(words.end(), instead.begin(), instead.end());
  return words;
}

RuntimeLine::Words RuntimeLine::Command() const {
  Words words = {subcommand_};
  for (const Option& option : options_) {
    words.insert(words.end(), option.words.begin(), option.words.end());
  }
  words.insert(words.end(), rest_.begin(), rest_.end());
  return Command(words);
}

std::string RealRuntime() {
  const char* set_in_file = getenv("RDMASHIM_RUNTIME");
  if (set_in_file != nullptr && *set_in_file != '\0') return set_in_file;
  if (std::string named = ReadSetting("/etc/rdmashim/runtime"); !named.empty()) return named;
  // An engine may have cleared the environment.
  const char* path = getenv("PATH");
  const std::string folders = absl::StrCat(path == nullptr ? "" : path,
                                           ":/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin");
  for (const char* name : {"runc", "crun"}) {
    for (const absl::string_view folder : absl::StrSplit(folders, ':', absl::SkipEmpty())) {
      if (std::string file = absl::StrCat(folder, "/", name); access(file.c_str(), X_OK) == 0) {
        return file;
      }
    }
  }
  return "runc";
}

bool IsPlainRuntime(const std::string& runtime) {
  return BaseName(runtime) == "runc" || BaseName(runtime) == "crun";
}

bool IsNvidiaRuntime(const std::string& runtime) {
  return BaseName(runtime).starts_with("nvidia-container-runtime");
}

}  // namespace rdmashim::oci
