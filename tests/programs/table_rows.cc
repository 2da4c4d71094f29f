// Prints each row of the command tables: its name, family, id, and the ids of its attributes. What
// a vendor adds to one has a line of its own, as in CQ_CREATE+mlx5.
#include <iostream>

#include "verbs/table.h"

int main() {
  namespace verbs = rdmashim::verbs;
  const auto print = [](const auto& params) {
    for (const verbs::Param& param : params) {
      if (param.kind != verbs::Kind::kMember) std::cout << ' ' << param.attr;
    }
  };
  for (const verbs::Command& command : verbs::AllCommands()) {
    std::cout << command.name.c_str() << ' ' << static_cast<int>(command.key.family) << ' '
              << command.key.id;
    print(command.params);
    std::cout << '\n';
    for (const verbs::Vendor& vendor : verbs::AllVendors()) {
      const verbs::Extension* extension = verbs::FindExtension(vendor.driver, command.key);
      if (extension == nullptr) continue;
      std::cout << command.name.c_str() << '+' << vendor.name.c_str() << " 0 " << command.key.id;
      print(extension->params);
      std::cout << '\n';
    }
  }
}
