// Serves the sockets by which the rdmashim command asks about this sandbox, and changes it.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include "control/control_socket.h"

namespace rdmashim::broker {

class Sandbox;

// Root and `user` may ask. They may change it too, but only from outside every sandbox, and an
// imposed one only root may change.
void ServeControl(Sandbox& sandbox, control::Servers servers, uid_t user = geteuid());

}  // namespace rdmashim::broker
