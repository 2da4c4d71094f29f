#include "cli/kubectl.h"

#include <sys/mman.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/capture.h"
#include "base/files.h"
#include "base/printable.h"
#include "policy/policy_file.h"
#include "relay/selectors.h"

namespace rdmashim::cli {
namespace {

// The API server ends a request after a minute.
constexpr uint32_t kLongestMeasuringMs = 30'000;

Captured Kubectl(const KubectlOptions& options, std::vector<std::string> words) {
  words.insert(words.begin(), options.flags.begin(), options.flags.end());
  words.insert(words.begin(), "kubectl");
  return Capture(words);
}

relay::Message Post(const KubectlOptions& options, const std::string& path,
                    const relay::Message& message) {
  const UniqueFd body(memfd_create("request", MFD_CLOEXEC));
  if (!body || !WriteAll(body.get(), relay::Encode(message)))
    return relay::FailureOf(absl::ErrnoToStatus(errno, "cannot hold the request"));
  const Captured done =
      Kubectl(options, {"create", absl::StrCat("--raw=", relay::kApiPath, path),
                        absl::StrCat("--filename=/proc/", getpid(), "/fd/", body.get())});
  if (done.status == 0) return relay::Decode(done.out);
  // Its command line is not quoted, as that may have a token.
  std::string text = Printable(absl::StrCat("kubectl: ", absl::StripAsciiWhitespace(done.err)));
  if (absl::StrContains(text, "(Forbidden)")) {
    text += path == "/changes" ? "; a change takes the ClusterRole rdmashim-operator"
                               : "; give -n and a namespace that you may view";
  } else if (absl::StrContains(text, "(NotFound)") ||
             absl::StrContains(text, "(ServiceUnavailable)")) {
    text += "; see that rdmashim's chart is installed, and that rdmashim-commands runs";
  }
  return relay::Failure{text, true};
}

relay::Message SendThroughKubectl(const KubectlOptions& options, const std::string& of_context,
                                  relay::Command command) {
  if (command.measuring_ms > kLongestMeasuringMs)
    return relay::Failure{"the API server would not wait so long; give an --interval up to 30"};
  relay::Scope& scope = command.scope;
  const auto named = relay::SelectorParts::Of(scope.selector.value_or(""));
  if (!options.all_namespaces) {
    scope.space = options.space;
    if (scope.space.empty()) scope.space = named.space.empty() ? of_context : named.space;
  }
  if ((named.kind == "pod" || named.kind == "job") && named.space.empty()) {
    if (scope.space.empty() && !options.all_namespaces) scope.space = "default";
    if (!scope.space.empty())
      scope.selector = absl::StrCat(named.kind, ":", scope.space, "/", named.name);
  }
  if (!scope.space.empty() && !policy::IsPlainName(scope.space))
    return relay::Failure{Printable("no namespace can have the name " + scope.space)};
  if (!command.is_change) {
    const std::string in = scope.space.empty() ? "" : "/namespaces/" + scope.space;
    return Post(options, in + "/queries", command);
  }
  // kubectl fails alike whether or not the request has gone out. So a greeting goes first, and
  // meets whatever would refuse the change.
  const relay::Message greeted = Post(options, "/changes", relay::Hello());
  if (!std::holds_alternative<relay::Hello>(greeted))
    return relay::Failure{relay::AsFailure(greeted).text};
  return Post(options, "/changes", command);
}

}  // namespace

Road RoadThroughKubectl(KubectlOptions options) {
  std::string of_context;
  // This fails where there is no context, as in a pod. Any other fault shows again later.
  if (options.space.empty() && !options.all_namespaces) {
    of_context = Kubectl(options, {"config", "view", "--minify",
                                   "--output=jsonpath={.contexts[0].context.namespace}"})
                     .Output()
                     .value_or("");
  }
  return std::bind_front(SendThroughKubectl, std::move(options), std::move(of_context));
}

}  // namespace rdmashim::cli
