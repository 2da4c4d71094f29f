// Look-ups in the command tables.
#pragma once

#include <span>

#include "verbs/schema.h"

namespace rdmashim::verbs {

// Each returns null if there is no such row.
const Command* FindCommand(Key key);
const Extension* FindExtension(uint32_t driver, Key command);
const Vendor* FindVendor(uint32_t driver);

std::span<const Command> AllCommands();
std::span<const Vendor> AllVendors();

}  // namespace rdmashim::verbs
