// What the keys of [rdma.set] make of the values that a program asks for.
#pragma once

#include "policy/layers.h"

namespace rdmashim::policy {

inline constexpr std::array kPathSettings = {Key::kSetGid, Key::kSetTrafficClass,
                                             Key::kSetServiceLevel};

bool SetsPaths(const Policy& policy);

// `map` is the value of a key of Type::kMap, which may be unset.
uint8_t Mapped(const Value& map, uint8_t asked);
// For a traffic class that lacks its two low bits. An entry for 106 then serves 104 too.
uint8_t MappedWithoutEcn(const Value& map, uint8_t asked);
// Whether the map could have given this value.
bool Gives(const Value& map, uint8_t value);

// The map that comes before the rule on this need, if there is one.
const Value* MapBefore(const Policy& policy, const Need& need);

// Whether the program may hand a GID index to the NIC with no command, so that only the host's own
// indexes are safe to show.
bool KeepsHostIndexes(const Layers& layers, const verbs::Vendor& vendor);

// For `check`: the settings that have no effect, or whose results a rule refuses.
std::vector<std::string> NotesOnPathSettings(const Layers& layers);

}  // namespace rdmashim::policy
