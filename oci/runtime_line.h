// The command line of an OCI runtime: runc's or crun's.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rdmashim::oci {

class RuntimeLine {
 public:
  using Words = std::vector<std::string>;
  using Names = std::initializer_list<std::string_view>;  // of one option, without dashes

  explicit RuntimeLine(Words words);

  // The values of --rdmashim-policy, a global option that the real runtime is never given.
  [[nodiscard]] const Words& policies() const { return policies_; }
  // The line as it came, but for that option.
  [[nodiscard]] const Words& given() const { return given_; }

  [[nodiscard]] const std::string& subcommand() const { return subcommand_; }
  // The subcommand's first operand.
  [[nodiscard]] const std::string& id() const { return id_; }

  // An option's values, be it global or the subcommand's.
  [[nodiscard]] Words Values(Names names) const;
  [[nodiscard]] std::string Last(Names names, const std::string& absent = "") const;

  // These edit the subcommand's options.
  void Remove(Names names);
  void Add(const std::string& name, const std::string& value);

  // With the real runtime in front.
  [[nodiscard]] Words Command() const;
  // The same global options, with another subcommand.
  [[nodiscard]] Words Command(const Words& instead) const;

 private:
  struct Option {
    std::string name;
    std::string value;
    Words words;
  };

  static size_t ReadOption(const Words& words, size_t at, std::vector<Option>& options);

  Words policies_;
  Words given_;
  std::vector<Option> globals_;
  std::string subcommand_;
  std::vector<Option> options_;
  std::string id_;
  Words rest_;  // from the id on, or for `create` and `run` the operands alone
};

// $RDMASHIM_RUNTIME, or else the first line of /etc/rdmashim/runtime, or else runc or crun.
std::string RealRuntime();
// Whether that is runc or crun, which add nothing to a spec, and whether it is NVIDIA's.
bool IsPlainRuntime(const std::string& runtime);
bool IsNvidiaRuntime(const std::string& runtime);

}  // namespace rdmashim::oci
