// GPUDirect's export: from a program's request to a new dma-buf fd. The broker runs it on its own
// copy of the argument, with files that the program has passed to it.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "base/result.h"
#include "base/unique_fd.h"
#include "nvidia/rows.h"

namespace rdmashim::dmabuf {

struct ExportFiles {
  UniqueFd gpu;
  UniqueFd control;  // the nvidiactl file that the client was made on; none if the shim found none
  UniqueFd dmabuf;   // for an append
};

struct Exported {
  Result status;          // the driver's, or minus an errno
  UniqueFd dmabuf{};      // if a new one was made
  std::string refusal{};  // why not, if the driver would have done it and must not
};

// Edits `argument` as the driver would, but leaves the program's own fd number at its start.
Exported Export(const nvidia::Escape& escape, const ExportFiles& files,
                std::span<std::byte> argument);

}  // namespace rdmashim::dmabuf
