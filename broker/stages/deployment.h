// How a sandbox came to be. All that differs between the ways of running a broker follows from
// this.
#pragma once

namespace rdmashim::broker {

struct Deployment {
  // An engine made it. A device cgroup guards the nodes in place of Landlock, it has a folder in
  // the registry, and only root may change it.
  bool imposed = false;
  // Members with other devices and policies may join it, and launches may nest in those.
  bool shared = false;
  // Its members are containers. The broker lives in the first one's network, and ends with the
  // last.
  bool of_containers = false;
};

inline constexpr Deployment kVoluntary = {};
inline constexpr Deployment kContainer = {.imposed = true, .of_containers = true};
inline constexpr Deployment kPod = {.imposed = true, .shared = true, .of_containers = true};
inline constexpr Deployment kSlurmJob = {.imposed = true, .shared = true};

}  // namespace rdmashim::broker
