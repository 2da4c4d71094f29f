// rdmashim-agent as the packages have it: without the commands for Kubernetes, and their libraries.

#include "agent/service/command_line.h"

int main(int argc, char** argv) { return rdmashim::agent::RunAgent(argc, argv); }
