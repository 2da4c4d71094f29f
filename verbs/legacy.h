// Turns a command written to the device fd into the INVOKE_WRITE ioctl that means the same.
#pragma once

#include <cstdint>

#include "verbs/builder.h"
#include "verbs/request.h"

namespace rdmashim::verbs {

// Makes the checks of the kernel's ib_uverbs_write. `ioctl` then points into `written`.
DecodeError ConvertWrite(Bytes written, uint32_t driver, Builder& ioctl);

}  // namespace rdmashim::verbs
