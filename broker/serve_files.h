// Opening and closing on the program's behalf.
#pragma once

#include "broker/call.h"

namespace rdmashim::broker {

// Each serves the op of the same name; see protocol/call.h.
void LookupNode(const Call& call);
void OpenFile(const Call& call);
Result OpenNode(const Call& call);
Result Borrow(const Call& call);
Result Adopt(const Call& call);
Result Close(const Call& call);

// 0 if the sandbox has this node; -ENOENT if it is hidden; -ENODEV if it is none of ours.
Result NodeState(const Config& config, dev_t number);

// The socket of the slot's last Op::kBorrow, and the next fd that came over it.
UniqueFd TakeLoanSocket(const Call& call);
UniqueFd ReceiveLoan(const UniqueFd& socket);

// If `fd` is a character device.
std::optional<dev_t> NodeNumber(int fd);

}  // namespace rdmashim::broker
