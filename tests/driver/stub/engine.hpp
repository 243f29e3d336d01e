// A card's command streamer. It follows real command buffers far enough to signal their ends.
#pragma once
#include <condition_variable>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#include "card.hpp"

namespace stub {

// Reads command buffers, in a thread of its own.
struct Engine {
  struct Batch { u64 address, fence, value; };

  Node& node;
  std::mutex mutex;
  std::condition_variable woken;
  std::deque<Batch> batches;
  std::map<u32, u32> registers;
  std::atomic<bool> started = false, closed = false;

  explicit Engine(Node& node) : node(node) {}

  void submit(Batch batch) {
    if (!started.exchange(true)) std::thread([this] { serve(); }).detach();
    Lock lock(mutex);
    batches.push_back(batch);
    woken.notify_one();
  }

  void serve() {
    for (;;) {
      Lock lock(mutex);
      woken.wait(lock, [&] { return !batches.empty(); });
      const Batch batch = batches.front();
      batches.pop_front();
      lock.unlock();
      follow(batch.address);
      if (char* fence = batch.fence ? node.find(batch.fence) : nullptr) *(volatile u64*)fence = batch.value;
    }
  }

  static u32 length_of(u32 head) {
    switch (head >> 29) {
      case 0: return head >> 23 < 0x10 ? 1 : (head & (head >> 23 == 0x26 ? 0x3f : 0xff)) + 2;
      case 3: return (head >> 24 & 0x1f) == 0x09 ? 1 : (head & 0xff) + 2;
      default: return (head & 0xff) + 2;
    }
  }
  static u64 wide(const u32* words) { return words[0] | u64(words[1]) << 32; }

  u32& reg(u32 offset) { return registers[offset & 0x7fc]; }  // whichever engine's base it names
  u32 read(u32 offset) {
    const u32 low = offset & 0x7fc;
    return low == 0x358 || low == 0x3a8 ? ticks() : low == 0x35c ? ticks() >> 32 : reg(offset);
  }

  void follow(u64 address) {
    std::vector<u64> returns;
    for (bool skipping = false; !closed;) {
      const u32 head = node.at<u32>(address), length = length_of(head);
      const u32* w = (const u32*)&node.at<u32>(address);
      address += 4 * length;
      if (head >> 23 == 0x01) {  // MI_SET_PREDICATE
        const u32 mode = head & 0xf, result = reg(0x3bc) & 1;
        skipping = mode == 0xf || (mode == 1 && !result) || (mode == 2 && result);
      } else if (skipping) {
      } else if (head >> 23 == 0x0a) {  // MI_BATCH_BUFFER_END
        if (returns.empty()) return;
        address = returns.back(), returns.pop_back();
      } else if (head >> 23 == 0x31) {  // MI_BATCH_BUFFER_START
        if (head >> 22 & 1) returns.push_back(address);
        address = head >> 18 & 1 ? reg(0x600) | u64(reg(0x604)) << 32 : wide(w + 1);
      } else if (head >> 29 == 0) {
        control(w, length);
      } else if (head >> 29 == 2) {
        blit(w);
      } else if (head >> 16 == 0x7a00) {  // PIPE_CONTROL
        signal(w[1] >> 14 & 3, wide(w + 2) & ~3ull, wide(w + 4));
      } else if (head >> 18 == 0x7208 >> 2) {
        launch(w, length);
      }
    }
  }

  void signal(u32 operation, u64 address, u64 value) {
    if (operation) node.at<u64>(address) = operation == 1 ? value : ticks();
  }

  // COMPUTE_WALKER. Xe2's is a word longer than Alchemist's, from its interface descriptor on.
  void launch(const u32* w, u32 length) {
    const u32* descriptor = w + length - 21;
    const u32* after = w + length - 13;
    const u32 items = (descriptor[5] & 0x3ff) * (8 << (w[4] >> 30));  // threads times lanes
    // The descriptor starts with the address of the kernel's machine code.
    note("%u launch %u %u %x\n", node.card.bus, w[7] * w[8] * w[9], items, descriptor[0]);
    static const u64 microseconds = setting("STUB_US"), fatal_launch = setting("STUB_LOSE");
    if (setting("STUB_CRASH")) abort();
    static const std::string reset_file = in_sysroot("/reset");
    if (microseconds) usleep(microseconds);
    if (++node.card.launches == fatal_launch || access(reset_file.c_str(), F_OK) == 0) node.card.lost = true;
    while (node.card.lost) sleep(1);
    const u64 target = wide(after + 1);
    if ((after[0] & 3) == 1) node.at<u64>(target) = wide(after + 3);
    if ((after[0] & 3) == 3)
      for (u32 at = 0; at < (node.card.is_xe2() ? 32 : 16); at += 4) node.at<u32>(target + at) = 2 + at;
  }

  void blit(const u32* w) {
    const u32 opcode = w[0] >> 22 & 0x7f;
    if (opcode != 0x5a && opcode != 0x5b) return;  // Xe2's MEM_COPY and MEM_SET
    const u64 width = (w[1] & 0xffffff) + 1, height = w[0] >> 17 & 1 ? (w[2] & 0x3ffff) + 1 : 1;
    note("%u copy %lu\n", node.card.bus, width * height);
    for (u64 row = 0; row < height; ++row) {
      const auto start = [&](int base, int pitch) { return (char*)&node.at<char>(wide(w + base) + row * ((w[pitch] & 0x3ffff) + 1)); };
      if (opcode == 0x5a) memmove(start(7, 4), start(5, 3), width);
      else memset(start(4, 3), w[6] >> 24, width);
    }
  }

  void control(const u32* w, u32 length) {
    switch (w[0] >> 23) {
      case 0x1a: return compute(w + 1, length - 1);
      case 0x1c: return await(w);
      case 0x20:  // MI_STORE_DATA_IMM
        if (w[0] >> 21 & 1) node.at<u64>(wide(w + 1) & ~3ull) = wide(w + 3);
        else node.at<u32>(wide(w + 1) & ~3ull) = w[3];
        return;
      case 0x22: for (u32 at = 1; at < length; at += 2) reg(w[at]) = w[at + 1]; return;
      case 0x24: node.at<u32>(wide(w + 2)) = read(w[1]); return;
      case 0x26: return signal(w[0] >> 14 & 3, wide(w + 1) & ~7ull, wide(w + 3));  // MI_FLUSH_DW
      case 0x29: reg(w[1]) = node.at<u32>(wide(w + 2)); return;
      case 0x2a: reg(w[2]) = read(w[1]); return;
      case 0x2f: {  // MI_ATOMIC
        const u32 operation = w[0] >> 8 & 0x1f;
        const u64 address = wide(w + 1) & ~3ull, operand = length > 3 ? w[3] | u64(w[5]) << 32 : 0;
        if (operation < 4 || operation > 7) die("atomic %#x is not modelled", w[0]);
        const auto apply = [&](u64 old) { return operation == 4 ? operand : old + (operation == 5 ? 1 : operation == 6 ? -1 : operand); };
        if (w[0] >> 19 & 3) node.at<u64>(address) = apply(node.at<u64>(address));
        else node.at<u32>(address) = apply(node.at<u32>(address));
        return;
      }
      default: if (length > 1) die("command %#x is not modelled", w[0]);
    }
  }

  void await(const u32* w) {  // MI_SEMAPHORE_WAIT
    const bool indirect = w[0] >> 17 & 1;
    const u64 wanted = indirect ? reg(0x600) | u64(reg(0x604)) << 32 : w[1], address = wide(w + 2) & ~3ull;
    for (; !closed; pause_briefly()) {
      const u64 now = w[0] >> 16 & 1 ? read(address) : indirect ? node.at<u64>(address) : node.at<u32>(address);
      const bool holds[] = {now > wanted, now >= wanted, now < wanted, now <= wanted, now == wanted, now != wanted};
      if (holds[w[0] >> 12 & 7]) return;
    }
  }

  void compute(const u32* steps, u32 count) {  // MI_MATH
    std::map<u32, u64> own;  // 0x20 and 0x21 are the sources, 0x31 the result, 0x32 and 0x33 its flags
    const auto get = [&](u32 n) { return n < 16 ? reg(0x600 + 8 * n) | u64(reg(0x604 + 8 * n)) << 32 : own[n]; };
    const auto set = [&](u32 n, u64 value) {
      if (n < 16) reg(0x600 + 8 * n) = value, reg(0x604 + 8 * n) = value >> 32;
      else own[n] = value;
    };
    const auto result = [&](u64 value, bool carry) { own[0x31] = value, own[0x32] = -u64(!value), own[0x33] = -u64(carry); };
    for (const u32* step = steps; step < steps + count; ++step) {
      const u32 first = *step >> 10 & 0x3ff, second = *step & 0x3ff;
      const u64 a = own[0x20], b = own[0x21];
      switch (*step >> 20) {
        case 0x000: case 0x001: case 0x002: break;
        case 0x080: case 0x180: set(first, get(second)); break;
        case 0x081: set(first, 0); break;
        case 0x082: set(first, node.at<u64>(get(second))); break;
        case 0x181: node.at<u64>(get(first)) = get(second); break;
        case 0x100: result(a + b, a + b < a); break;
        case 0x101: result(a - b, a < b); break;
        case 0x102: result(a & b, false); break;
        case 0x103: result(a | b, false); break;
        case 0x105: result(a << b, false); break;
        default: die("arithmetic %#x is not modelled", *step);
      }
    }
  }
};

}  // namespace stub
