#include "cli/connection_list.h"

#include <functional>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/printable.h"
#include "cli/answers.h"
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

// Only a broker that an engine has started is believed about whose a connection is.
const std::string& ContainerOf(const control::Entry& entry, const control::Connection& one) {
  static const std::string kNone;
  return entry.imposed ? one.container : kNone;
}

// What has been made of a field's text, for as long as the next rows have the same.
class Repeated {
 public:
  explicit Repeated(std::function<std::string(const std::string&)> make)
      : make_(std::move(make)), made_(make_("")) {}

  const std::string& operator()(const std::string& text) {
    if (text != text_) made_ = make_(text_ = text);
    return made_;
  }

 private:
  std::function<std::string(const std::string&)> make_;
  std::string text_;
  std::string made_;
};

Repeated Cell(const char* if_empty = "") {
  return Repeated(
      [if_empty](const std::string& text) { return text.empty() ? if_empty : Printable(text); });
}

std::string JsonField(const char* name, const std::string& text) {
  return absl::StrCat(",\"", name, "\":", text.empty() ? "null" : Dump(text));
}

Repeated Field(const char* name) {
  return Repeated([name](const std::string& text) { return JsonField(name, text); });
}

template <typename T>
std::string JsonNumber(const std::optional<T>& number) {
  return number ? absl::StrCat(*number) : "null";
}

// "gid:3->5,class:0->106", with the values that [rdma.set] has changed.
std::string SetText(const control::Connection& one) {
  std::string text;
  const auto add = [&](const char* name, std::optional<uint8_t> asked,
                       std::optional<uint8_t> used) {
    if (asked && used && asked != used)
      absl::StrAppend(&text, text.empty() ? "" : ",", name, ":", *asked, "->", *used);
  };
  if (!one.asked || !one.used) return text;
  add("gid", one.asked->gid_index, one.used->gid_index);
  add("class", one.asked->traffic_class, one.used->traffic_class);
  add("level", one.asked->service_level, one.used->service_level);
  return text;
}

// As Repeated, for a path's field.
class RepeatedValues {
 public:
  const std::string& operator()(const std::optional<control::PathValues>& values) {
    if (std::exchange(values_, values) != values)
      text_ = values ? Dump(control::ToJson(*values)) : "null";
    return text_;
  }

 private:
  std::optional<control::PathValues> values_;
  std::string text_ = "null";
};

}  // namespace

void ConnectionList::PrintTable(Kind kind) {
  Table table({"NODE", "SANDBOX", "OWNER", "CONTAINER", "PID", "PROGRAM", "RANK", "DEVICE", "QP",
               "TYPE", "STATE", "SOURCE", "PEER", "AGE", "SENT/S", "RECEIVED/S", "STALLED", "SET",
               "RULE"});
  auto [container, program, device, type, state, source, rule] =
      std::array{Cell(), Cell(), Cell(), Cell(kUnknown), Cell(), Cell("-"), Cell()};
  Repeated peer([this](const std::string& address) {
    const std::string& name = names_.Of(address);
    return address.empty()
               ? "-"
               : Printable(name.empty() ? address : absl::StrCat(address, " (", name, ")"));
  });
  const bool watched = kind == Kind::kWatched;
  for (const auto& [entry, connections] : sandboxes_) {
    const std::string node = NodeOf(entry);
    const std::string shown_id = Printable(entry.sandbox);
    const std::string owner = ShortOwner(entry.owner);
    for (const control::Connection& one : connections) {
      const char* const stalled = !one.stalled ? kUnknown : *one.stalled ? "yes" : "no";
      table.Add({node, shown_id, owner, container(ContainerOf(entry, one)), one.pid,
                 program(one.program), one.rank ? absl::StrCat(*one.rank) : "", device(one.device),
                 FigureText(one.qp), type(one.type), state(one.state), source(one.source),
                 peer(one.peer), AgeText(one.age_seconds),
                 watched ? FigureText(one.sent_per_second) : "",
                 watched ? FigureText(one.received_per_second) : "", watched ? stalled : "",
                 SetText(one), rule(one.rule)});
    }
  }
  std::cout << table.Text();
}

// The rows are written by hand, as a JSON value for each field would take seconds for a large job.
void ConnectionList::PrintRows(Kind kind) {
  auto [container, program, device, type, source, state, rule] =
      std::array{Field("container"), Field("program"), Field("device"), Field("type"),
                 Field("source"),    Field("state"),   Field("rule")};
  Repeated peer([this](const std::string& address) {
    return JsonField("peer", address) + JsonField("peer_name", names_.Of(address));
  });
  RepeatedValues asked;
  RepeatedValues used;
  const char* separator = "";
  std::string row;
  for (const auto& [entry, connections] : sandboxes_) {
    std::string start = R"({"sandbox":)" + Dump(entry.sandbox);
    for (const auto& [name, value] : entry.owner.items()) {
      if (name != "container") start += JsonField(name.c_str(), value);
    }
    for (const control::Connection& one : connections) {
      row.clear();
      absl::StrAppend(&row, std::exchange(separator, ","), start,
                      container(ContainerOf(entry, one)), R"(,"pid":)", one.pid,
                      program(one.program), R"(,"rank":)", JsonNumber(one.rank), device(one.device),
                      R"(,"qp":)", JsonNumber(one.qp), type(one.type), source(one.source),
                      peer(one.peer), R"(,"peer_qp":)", JsonNumber(one.peer_qp),
                      R"(,"age_seconds":)", one.age_seconds, R"(,"asked":)",
                      asked(one.asked ? one.asked : one.used), R"(,"used":)", used(one.used));
      if (kind == Kind::kRefused) {
        absl::StrAppend(&row, rule(one.rule), "}");
      } else {
        absl::StrAppend(&row, state(one.state), R"(,"sent_per_second":)",
                        JsonNumber(one.sent_per_second), R"(,"received_per_second":)",
                        JsonNumber(one.received_per_second), R"(,"stalled":)",
                        !one.stalled   ? "null}"
                        : *one.stalled ? "true}"
                                       : "false}");
      }
      std::cout << row;
    }
  }
}

void ConnectionList::PrintJson(const Json& report, const char* field, Kind kind,
                               std::pair<const char*, ConnectionList*> also) {
  std::cout << absl::StripSuffix(Dump(report), "}");
  for (const auto& [name, list] : {also, std::pair(field, this)}) {
    if (list == nullptr) continue;
    std::cout << ",\"" << name << "\":[";
    list->PrintRows(kind);
    std::cout << "]";
  }
  std::cout << "}\n";
}

}  // namespace rdmashim::cli
