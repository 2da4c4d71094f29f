// A broker gets none of the program's environment, so it has its options built in.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_options() {
  return "halt_on_error=1 report_thread_leaks=0";
}
