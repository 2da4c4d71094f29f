// The page /metrics.
#pragma once

#include "agent/link/pages.h"
#include "agent/link/tls_links.h"
#include "agent/peering/peering.h"

namespace rdmashim::agent {

// What the agent counts. Either part may be null, and is then left out.
std::string AgentMetrics(const TlsLinks* links, const Peering* peering);

// The output of `COMMAND status --prometheus`, and then that of `own`.
Pages::mapped_type MetricsPage(Loop& loop, std::string command, std::function<std::string()> own);

}  // namespace rdmashim::agent
