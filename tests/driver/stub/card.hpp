// The stub's cards, their memory, and what a test can set and see.
#pragma once
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

namespace stub {

using u32 = uint32_t;
using u64 = uint64_t;
using Lock = std::unique_lock<std::mutex>;

constexpr u64 kFileSize = 1ull << 42, kPage = 1 << 16, kAddressMask = (1ull << 48) - 1;

template <class... Values>
[[noreturn]] void die(const char* format, Values... values) {
  dprintf(2, (std::string("stub card: ") + format + "\n").c_str(), values...);
  abort();
}

inline int setting(const char* name) { return getenv(name) ? atoi(getenv(name)) : 0; }
inline std::string in_sysroot(const char* path) { return std::string(getenv("XRUN_SYSROOT") ?: "/nowhere") + path; }

// Appends a line to the file that STUB_LOG names.
template <class... Values>
void note(const char* format, Values... values) {
  static const int log = getenv("STUB_LOG") ? open(getenv("STUB_LOG"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644) : -1;
  if (log >= 0) dprintf(log, format, values...);
}

inline u64 ticks() { return std::chrono::steady_clock::now().time_since_epoch().count() / 52; }  // 19.2 MHz
inline void pause_briefly() { usleep(50); }

// machine.py writes these numbers into the card's render node, in this order.
struct Card {
  u32 bus, pci_id, revision;
  uint16_t architecture, release, stepping;
  u32 slices, cores, engines_a_core;
  u64 mebibytes;        // 0 for an integrated GPU
  u64 taken_mebibytes;  // by other programs, such as a desktop

  std::atomic<u64> allocated = 0, launches = 0;
  std::atomic<bool> lost = false;

  bool is_xe2() const { return architecture >= 20; }
  u64 size() const { return mebibytes << 20; }
  u64 used() const { return (taken_mebibytes << 20) + allocated; }
};

// All buffers lie in one sparse file, which the driver maps by itself.
struct Memory {
  int file = memfd_create("stub card", MFD_CLOEXEC);
  char* bytes;
  std::atomic<u64> end = kPage;

  Memory() {
    if (ftruncate(file, kFileSize)) die("%s", "no memory file");
    bytes = (char*)mmap(nullptr, kFileSize, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
  }
};

inline Memory& memory() {
  static Memory only;
  return only;
}

struct Buffer {
  u64 offset, size;
  bool on_card, imported = false;
};

// One opening of a render node, with its address space.
struct Node {
  struct Mapping { u64 size; char* bytes; };

  Card& card;
  std::mutex mutex;
  std::map<u32, Buffer> buffers;
  std::map<u64, Mapping> mappings;  // by the card's address
  std::map<u32, struct Engine*> engines;
  u32 handles = 0;

  char* find(u64 address, u64 size = 1) {
    Lock lock(mutex);
    auto found = mappings.upper_bound(address &= kAddressMask);
    if (found == mappings.begin() || address + size > (--found)->first + found->second.size) return nullptr;
    return found->second.bytes + (address - found->first);
  }

  template <class T>
  volatile T& at(u64 address) {
    if (char* bytes = find(address, sizeof(T))) return *(T*)bytes;
    die("page fault at %#lx", address);
  }
};

}  // namespace stub
