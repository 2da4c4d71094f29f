#include "audit/log_lines.h"

#include <algorithm>
#include <array>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace rdmashim::audit {
namespace {

using namespace std::string_view_literals;

constexpr size_t kLongestLine = size_t{1} << 20;
constexpr std::string_view kRecordStart = R"({"version":)";

// Other file formats, by the bytes that they begin with.
constexpr auto kOtherFormats = std::to_array<std::pair<std::string_view, const char*>>({
    {"\x1f\x8b", "it is compressed with gzip; unpack it with zcat"},
    {"\x28\xb5\x2f\xfd", "it is compressed with zstd; unpack it with zstdcat"},
    {"\xfd\x37zXZ", "it is compressed with xz; unpack it with xzcat"},
    {"BZh9", "it is compressed with bzip2; unpack it with bzcat"},
    {"LPKSHHRH", "it is systemd's journal; print it with journalctl"},
    {"\xff\xfe", "it is UTF-16; save it as UTF-8"},
    {"\xfe\xff", "it is UTF-16; save it as UTF-8"},
    {"{\0"sv, "it is UTF-16; save it as UTF-8"},
    {"\0{"sv, "it is UTF-16; save it as UTF-8"},
});

LogLine Unreadable(const char* cause) { return {LogLine::Kind::kUnreadable, {}, cause}; }

LogLine Classify(const std::string& line) {
  for (const auto& [start, cause] : kOtherFormats) {
    if (line.starts_with(start)) return Unreadable(cause);
  }
  if (line.find('\0') != std::string::npos) return Unreadable("it is not text; remove it");

  // Syslog puts its own words before the record.
  const size_t start =
      line.find(absl::StrContains(line, std::string(kRecordStart)) ? kRecordStart : "{");
  const std::string_view text = std::string_view(line).substr(std::min(start, line.size()));
  const bool tagged = !text.empty() && line.find("rdmashim[") < start;
  Json json = ParseShallow(text);
  if (json.is_object() && (tagged || json.contains("needs") || json.contains("lost") ||
                           (json.contains("sandbox") && json.contains("version")))) {
    return {LogLine::Kind::kRecord, std::move(json)};
  }
  if (absl::StrContains(line, R"(\"needs\")") || absl::StrContains(line, R"("needs":)")) {
    return Unreadable("it is cut short, quoted or reformatted; give each record whole, on a line");
  }
  const bool begins_as_one =
      text.starts_with(kRecordStart) || (start == 0 && kRecordStart.starts_with(text));
  if (!json.is_object() && (tagged || begins_as_one)) {
    return Unreadable("it is cut short or damaged; remove it");
  }
  return {LogLine::Kind::kOther};
}

}  // namespace

absl::Status ForEachLogLine(const std::string& path,
                            const std::function<absl::Status(size_t, const LogLine&)>& visit) {
  std::ifstream file(path);
  std::string buffer(kLongestLine, '\0');
  for (size_t number = 1; file.good(); ++number) {
    file.getline(buffer.data(), std::ssize(buffer));
    const auto size = static_cast<size_t>(file.gcount());
    if (file.fail() && size + 1 == kLongestLine) {
      return absl::InvalidArgumentError(absl::StrCat(
          path, ":", number, ": the line is longer than 1 MiB; check that it is the right file"));
    }
    const std::string line = buffer.substr(0, file.good() ? size - 1 : size);
    if (line.find_first_not_of(" \r\t") == std::string::npos) continue;
    RETURN_IF_ERROR(visit(number, Classify(line)));
  }
  if (file.eof()) return absl::OkStatus();
  return absl::NotFoundError(
      absl::StrCat("cannot read the audit log ", path, ": ", strerror(errno)));
}

}  // namespace rdmashim::audit
