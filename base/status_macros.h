// Early returns for absl::Status, which the Abseil of Debian 12 lacks.
#pragma once

#include <utility>

#include "absl/status/statusor.h"

#define RETURN_IF_ERROR(...)                                                 \
  do {                                                                       \
    if (absl::Status failure = (__VA_ARGS__); !failure.ok()) return failure; \
  } while (false)

// `target` may be a declaration.
#define ASSIGN_OR_RETURN(target, ...) \
  RDMASHIM_ASSIGN(RDMASHIM_PASTE(result_of_line_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): a declaration cannot stand in parentheses
#define RDMASHIM_ASSIGN(result, target, ...) \
  auto result = (__VA_ARGS__);               \
  if (!result.ok()) return result.status();  \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define RDMASHIM_PASTE(head, tail) RDMASHIM_PASTE_EXPANDED(head, tail)
#define RDMASHIM_PASTE_EXPANDED(head, tail) head##tail
