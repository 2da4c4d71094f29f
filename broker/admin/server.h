// Serves the control protocol: who may say what there, and which code answers.
#pragma once

#include "broker/admin/admit.h"

namespace rdmashim::broker {

// Starts the control thread. Root and `user` may ask. They may change the sandbox too, but only
// from outside every sandbox. An imposed one only root may change or join.
bool StartServer(Sandbox& sandbox, Admission& admission, const control::Registration& registration,
                 uid_t user);

}  // namespace rdmashim::broker
