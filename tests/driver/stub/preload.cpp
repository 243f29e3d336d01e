// A stand-in for Linux's xe driver and Arc cards, to be preloaded. Intel's real driver runs on it.
// It keeps the cards' memory and follows command buffers. It runs no kernel.
//
// The cards are the render nodes under $XRUN_SYSROOT, and the machine's own are hidden. A card hangs
// and is reset at its next launch once $XRUN_SYSROOT/reset exists.
//
//   STUB_LOSE=500   the launch at which a card hangs and is reset
//   STUB_LOG=FILE   gets a line for each launch, copy and export, which starts with the card's bus
//   STUB_US=100     the microseconds that each launch takes
//   STUB_CRASH=1    the first launch ends the process
//   STUB_OPEN=crash what opening a card does to the process: crash or hang
#include <dirent.h>
#include <dlfcn.h>

#include <csignal>
#include <cstdarg>
#include <fstream>

#include "ioctls.hpp"

#define REAL(name) static const auto real = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace stub {

constexpr int kDescriptors = 1024, kBuses = 256;
std::atomic<Node*> nodes[kDescriptors];
std::atomic<Card*> cards[kBuses];

Node* node_of(int descriptor) { return descriptor >= 0 && descriptor < kDescriptors ? nodes[descriptor].load() : nullptr; }
bool is_in_dev_dri(const char* path) { return strncmp(path, "/dev/dri", 8) == 0; }

// Level Zero and OpenCL each open a card, and share its memory.
Card* card_at(const char* path) {
  std::ifstream file(in_sysroot(path));
  Card* read = new Card;
  file >> read->bus >> read->pci_id >> read->revision >> read->architecture >> read->release >> read->stepping >>
      read->slices >> read->cores >> read->engines_a_core >> read->mebibytes >> read->taken_mebibytes;
  Card* known = nullptr;
  if (file && cards[read->bus].compare_exchange_strong(known, read)) return read;
  delete read;
  return known;
}

int open_node(const char* path) {
  Card* card = card_at(path);
  if (!card) return errno = ENOENT, -1;
  const std::string fault = getenv("STUB_OPEN") ?: "";
  if (fault == "crash") raise(SIGSEGV);
  while (fault == "hang") sleep(1);
  const int descriptor = fcntl(memory().file, F_DUPFD_CLOEXEC, 0);
  if (descriptor >= kDescriptors) die("%s", "too many open files");
  nodes[descriptor] = new Node{*card};
  return descriptor;
}

}  // namespace stub

extern "C" {

// What Sysman would report, which does not run on the stub.
uint64_t stub_free_bytes(int bus) { return stub::cards[bus].load()->size() - stub::cards[bus].load()->used(); }
uint64_t stub_launches(int bus) { return stub::cards[bus].load()->launches; }

DIR* opendir(const char* path) {
  REAL(opendir);
  return real(stub::is_in_dev_dri(path) ? stub::in_sysroot(path).c_str() : path);
}

int open(const char* path, int flags, ...) {
  REAL(open);
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  return stub::is_in_dev_dri(path) ? stub::open_node(path) : real(path, flags, mode);
}

int close(int descriptor) {
  REAL(close);
  if (stub::node_of(descriptor)) stub::nodes[descriptor] = nullptr;
  return real(descriptor);
}

int ioctl(int descriptor, unsigned long request, void* argument) {
  REAL(ioctl);
  stub::Node* node = stub::node_of(descriptor);
  if (!node) return real(descriptor, request, argument);
  const int error = stub::answer(*node, request, argument);
  return error ? (errno = error, -1) : 0;
}

}  // extern "C"
