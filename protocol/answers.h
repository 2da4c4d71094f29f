// Answers that the broker gives ahead of the questions, to save the shim trips. No rule rests on
// them: the broker has edited and vetted each as if the program had asked.
#pragma once

#include <rdma/ib_user_ioctl_verbs.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace rdmashim::protocol {

// One port's GID table, as the sandbox sees it.
struct PortGids {
  // The F_SETSIG value of `events`. No device file has it.
  static constexpr int kTag = 64;

  // The caller's fd of an async event file that is older than this table, or -1 for no table. The
  // kernel makes it readable as it changes a GID.
  int32_t events;
  uint32_t length;                               // of the port's table
  uint32_t count;                                // of the entries that are not empty
  std::array<ib_uverbs_gid_entry, 256> entries;  // in the order of their indexes
};

// What librdmacm asks about an id after an event.
struct CmAnswers {
  // An id's place in the mailbox is its number modulo this.
  static constexpr size_t kPlaces = 64;

  struct Answer {
    uint16_t command;   // QUERY or INIT_QP_ATTR
    uint16_t size;      // of the response
    uint32_t argument;  // the option, or the QP state
    std::array<std::byte, 440> response;
  };

  // A sequence lock: 0 while there are no answers, and never the same for two sets of them.
  std::atomic<uint64_t> version;
  uint32_t id;
  int32_t fd;
  uint8_t tag;  // as in FileInfo
  uint8_t count;
  std::array<Answer, 6> answers;
};

}  // namespace rdmashim::protocol
