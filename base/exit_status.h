#pragma once

namespace rdmashim {

// The exit status when rdmashim itself fails, as opposed to the program that it runs.
inline constexpr int kFailureStatus = 125;

}  // namespace rdmashim
