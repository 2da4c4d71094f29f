// without_landlock COMMAND...: runs it as if the kernel had no Landlock.
#include <seccomp.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

int main(int argc, char** argv) {
  scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
  seccomp_attr_set(filter, SCMP_FLTATR_CTL_SSB, 1);
  seccomp_rule_add_array(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(landlock_create_ruleset), 0,
                         nullptr);
  if (argc > 1 && seccomp_load(filter) == 0) execv(argv[1], &argv[1]);
  perror("without_landlock");
  return 1;
}
