// A stand-in: only the file by which NCCL and UCX learn that nvidia-peermem is loaded.
#include <linux/module.h>

MODULE_VERSION("0");
MODULE_DESCRIPTION("rdmashim's stand-in for nvidia-peermem");
MODULE_LICENSE("Dual MIT/GPL");
