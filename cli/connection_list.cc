#include "cli/connection_list.h"

#include "absl/strings/str_cat.h"
#include "audit/status_report.h"
#include "base/printable.h"
#include "cli/table.h"

namespace rdmashim::cli {
namespace {

std::string AgeText(uint64_t seconds) {
  for (const auto& [unit, letter] : {std::pair(86400U, "d"), {3600, "h"}, {60, "m"}}) {
    if (seconds >= uint64_t{2} * unit) return absl::StrCat(seconds / unit, letter);
  }
  return absl::StrCat(seconds, "s");
}

// As a SANDBOX argument has it.
std::string ShortOwner(const Json& owner) {
  if (owner.contains("job")) return Printable("job:" + owner.value("job", ""));
  if (!owner.contains("pod")) return "";
  return Printable(absl::StrCat("pod:", owner.value("namespace", ""), "/", owner.value("pod", "")));
}

std::string TextOrDash(const std::string& text) { return text.empty() ? "-" : Printable(text); }

// Keeps the string that the field has, as one object serves for every row.
void SetText(Json& field, const std::string& text) {
  if (text.empty()) {
    field = nullptr;
  } else if (field.is_string()) {
    field.get_ref<std::string&>() = text;
  } else {
    field = text;
  }
}

}  // namespace

void ConnectionList::Take(Json& answer) {
  OfSandbox taken = {Json::object(), audit::UnpackConnections(answer.at("connections"))};
  answer.erase("connections");
  for (const char* field : audit::kOwnerFields) {
    if (answer.contains(field)) taken.owner[field] = answer[field];
  }
  // As with the other fields that say whose it is, only root's broker is believed.
  if (answer["uid"] != 0) {
    for (audit::Connection& one : taken.connections) one.container.clear();
  }
  const std::lock_guard lock(mutex_);
  sandboxes_[answer["sandbox"]] = std::move(taken);
}

size_t ConnectionList::size() const {
  size_t count = 0;
  for (const auto& [id, sandbox] : sandboxes_) count += sandbox.connections.size();
  return count;
}

size_t ConnectionList::CountOf(const std::string& sandbox) const {
  const auto found = sandboxes_.find(sandbox);
  return found == sandboxes_.end() ? 0 : found->second.connections.size();
}

void ConnectionList::PrintTable(Kind kind, std::ostream& out) {
  std::vector<Row> rows = {{"SANDBOX", "OWNER", "CONTAINER", "PID", "PROGRAM", "RANK", "DEVICE",
                            "QP", "TYPE", "STATE", "SOURCE", "PEER", "AGE", "SENT/S", "RECEIVED/S",
                            "STALLED", "RULE"}};
  for (const auto& [id, sandbox] : sandboxes_) {
    const std::string shown_id = Printable(id);
    const std::string owner = ShortOwner(sandbox.owner);
    for (const audit::Connection& one : sandbox.connections) {
      const auto watched = [&](std::string text) {
        return kind == Kind::kWatched ? std::move(text) : "";
      };
      const std::string& name = names_.Of(one.peer);
      rows.push_back(
          {shown_id, owner, Printable(one.container), absl::StrCat(one.pid), Printable(one.program),
           one.rank ? absl::StrCat(*one.rank) : "", Printable(one.device), FigureText(one.qp),
           one.type.empty() ? kUnknown : Printable(one.type), watched(Printable(one.state)),
           TextOrDash(one.source),
           name.empty() ? TextOrDash(one.peer) : absl::StrCat(Printable(one.peer), " (", name, ")"),
           AgeText(one.age_seconds), watched(FigureText(one.sent_per_second)),
           watched(FigureText(one.received_per_second)),
           watched(!one.stalled   ? kUnknown
                   : *one.stalled ? "yes"
                                  : "no"),
           Printable(one.rule)});
    }
  }
  for (const std::string& line : AlignColumns(rows)) out << line << '\n';
}

void ConnectionList::PrintJson(Kind kind, std::ostream& out) {
  const char* separator = "";
  out << '[';
  for (const auto& [id, sandbox] : sandboxes_) {
    Json row = {{"sandbox", id}};
    row.update(sandbox.owner);
    for (const audit::Connection& one : sandbox.connections) {
      SetText(row["container"], one.container);
      row["pid"] = one.pid;
      SetText(row["program"], one.program);
      row["rank"] = audit::OrNull(one.rank);
      SetText(row["device"], one.device);
      row["qp"] = audit::OrNull(one.qp);
      SetText(row["type"], one.type);
      SetText(row["source"], one.source);
      SetText(row["peer"], one.peer);
      SetText(row["peer_name"], names_.Of(one.peer));
      row["peer_qp"] = audit::OrNull(one.peer_qp);
      row["age_seconds"] = one.age_seconds;
      if (kind == Kind::kRefused) {
        SetText(row["rule"], one.rule);
      } else {
        SetText(row["state"], one.state);
        row["sent_per_second"] = audit::OrNull(one.sent_per_second);
        row["received_per_second"] = audit::OrNull(one.received_per_second);
        row["stalled"] = audit::OrNull(one.stalled);
      }
      out << std::exchange(separator, ",") << Dump(row);
    }
  }
  out << ']';
}

}  // namespace rdmashim::cli
