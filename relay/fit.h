// Keeps a node's answer within its share.
#pragma once

#include "relay/messages.h"

namespace rdmashim::relay {

// A row whose answer does not fit gets an error instead, and one row counts those for which even
// that has no room. The site's sandboxes come first, and of those the smallest, so that no tenant's
// answer can crowd out another's.
void FitRows(std::vector<Row>& rows, size_t room);

}  // namespace rdmashim::relay
