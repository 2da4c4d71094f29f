#pragma once

#include <cstdint>

namespace rdmashim {

// The FNV-1a hash, which audit records and containers' folders have stored, so it cannot change.
// Feed it in pieces by passing the last result. It tells mistakes apart, and stops no forgery.
constexpr uint64_t Fingerprint(const char* bytes, uint64_t size,
                               uint64_t hash = 0xcbf29ce484222325) {
  for (uint64_t i = 0; i < size; ++i) {
    hash = (hash ^ static_cast<unsigned char>(bytes[i])) * 0x100000001b3;
  }
  return hash;
}

}  // namespace rdmashim
