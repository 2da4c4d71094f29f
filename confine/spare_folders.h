// Empty folders that have a Landlock rule, for a program that makes a folder in /.
//
// A new folder there has no rule (see landlock.h), but a rule follows its inode. So the shim
// renames a spare one to where the program wants a folder. They are named 0, 1 and so on.
#pragma once

#include <string>
#include <vector>

#include "base/unique_fd.h"

namespace rdmashim::confine {

class SpareFolders {
 public:
  // None if / cannot be written.
  static SpareFolders Make();
  // Removes those of brokers that were killed.
  static void RemoveStale();

  SpareFolders() = default;
  SpareFolders(SpareFolders&&) = default;
  SpareFolders& operator=(SpareFolders&&) = default;
  ~SpareFolders() { Remove(); }

  // The folder that holds them, or empty.
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::vector<std::string> Paths() const;
  // Those that have not been used.
  void Remove() const;

 private:
  std::string path_;
  UniqueFd lock_;  // of that folder, which shows that its broker lives
};

}  // namespace rdmashim::confine
