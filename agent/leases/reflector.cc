#include "agent/leases/reflector.h"

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/printable.h"

namespace rdmashim::agent {

using nlohmann::json;

Reflector::Reflector(Loop& loop, AsyncApi& api, std::string path,
                     std::function<void()> state_changed)
    : loop_(loop), api_(api), path_(std::move(path)), state_changed_(std::move(state_changed)) {
  loop_.Post(attempt_.Guard([this] { List(""); }));
}

void Reflector::SetState(State state) {
  if (std::exchange(state_, state) != state) state_changed_();
}

// With no resourceVersion, the read is consistent. The token is in base64 for URLs.
void Reflector::List(const std::string& token) {
  if (token.empty()) BeginList();
  api_.Call("GET", absl::StrCat(path_, "&limit=500&continue=", token), {},
            attempt_.Guard([this](const absl::StatusOr<json>& page) {
              if (!page.ok()) return Break(page.status());
              version_ = TextAt(*page, {"metadata", "resourceVersion"});
              if (version_.empty()) return Break(absl::UnavailableError("the answer is no list"));
              for (const json& object : MemberAt(*page, {"items"})) Listed(object);
              const std::string next = TextAt(*page, {"metadata", "continue"});
              if (!next.empty()) return List(next);
              EndList();
              Watch();
            }));
}

void Reflector::Watch() {
  attempt_.Renew();
  opened_.reset();
  failure_ = absl::UnavailableError("the API server is slow to begin a watch");
  loop_.After(kLongestSilence, attempt_.Guard([this] {
    if (!opened_ && state_ == State::kCurrent) SetState(State::kBroken);
  }));
  loop_.After(absl::Seconds(30), attempt_.Guard([this] {
    if (!opened_) Break(failure_);
  }));
  const auto opened = [this] {
    opened_ = loop_.Now();
    SetState(State::kCurrent);
  };
  const auto ended = [this](const absl::Status& status) {
    if (!status.ok()) return Break(status);
    if (!opened_ || loop_.Now() - *opened_ < absl::Seconds(1))
      return Break(absl::UnavailableError("the API server has ended a watch at once"));
    failures_ = 0;
    Watch();
  };
  watch_ = api_.Watch(
      absl::StrCat(path_, "&watch=1&allowWatchBookmarks=true&timeoutSeconds=",
                   absl::ToInt64Seconds(UpTo(absl::Minutes(10))), "&resourceVersion=", version_),
      {attempt_.Guard(opened), attempt_.Guard([this](const json& event) { Take(event); }),
       attempt_.Guard(ended)});
}

void Reflector::Take(const json& event) {
  const std::string type = TextAt(event, {"type"});
  const json& object = MemberAt(event, {"object"});
  const std::string version = TextAt(object, {"metadata", "resourceVersion"});
  // That is how a 410 comes, when the server no longer has the events since `version_`.
  if (type == "ERROR" || version.empty())
    return Break(absl::OutOfRangeError("a watch has failed: " + TextAt(object, {"message"})));
  version_ = version;
  if (type != "BOOKMARK") Changed(object, type == "DELETED");
}

// It lists again, since a watch that is resumed does not say when it has caught up.
void Reflector::Break(absl::Status status) {
  attempt_.Renew();
  watch_.reset();
  if (opened_ && loop_.Now() - *opened_ > absl::Seconds(10)) failures_ = 0;
  opened_.reset();
  failure_ = std::move(status);
  if (failures_ == 0) {
    Log(LogLevel::kWarn,
        Printable(absl::StrCat("cannot follow ", path_, " for now: ", failure_.message())));
  }
  loop_.After(BackOff(failures_++, failure_), attempt_.Guard([this] { List(""); }));
  SetState(State::kBroken);
}

}  // namespace rdmashim::agent
