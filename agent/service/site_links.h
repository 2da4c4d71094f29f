// Links whose keys follow a file, so that a change of key needs no restart.
#pragma once

#include "agent/link/tls_links.h"

namespace rdmashim::agent {

// The result must last as long as the loop runs. While the file is bad, the earlier keys stay.
absl::StatusOr<std::unique_ptr<TlsLinks>> ListenWithKeyFile(IoLoop& loop,
                                                            const std::string& endpoint,
                                                            const std::string& key_file);

}  // namespace rdmashim::agent
