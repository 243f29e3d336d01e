// Notes the first touch of a closed page, opens that page, and lets the kernel go on.
// Any other fault goes to the handler that was there before.
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

static struct sigaction earlier;
static uintptr_t begin, end, page, touched;

static void note(int, siginfo_t* fault, void*) {
  const uintptr_t address = (uintptr_t)fault->si_addr;
  const bool is_ours = address >= begin && address < end;
  if (!is_ours || mprotect((void*)(address / page * page), page, PROT_READ | PROT_WRITE)) {
    sigaction(SIGSEGV, &earlier, NULL);
    return;
  }
  __sync_bool_compare_and_swap(&touched, 0, address);
}

extern "C" void fence_watch(uintptr_t first, size_t size) {
  begin = first, end = first + size, page = sysconf(_SC_PAGESIZE), touched = 0;
  struct sigaction action = {};
  action.sa_sigaction = note, action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, &earlier);
}

// Gives the address that was touched, or 0.
extern "C" uintptr_t fence_stop() {
  sigaction(SIGSEGV, &earlier, NULL);
  return touched;
}
