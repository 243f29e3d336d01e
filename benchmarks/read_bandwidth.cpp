// Prints how many GB a second THREADS threads can read from memory: the ceiling for decoding.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

using Line = uint64_t __attribute__((vector_size(64)));

constexpr size_t kBytes = size_t{1} << 30;  // far more than any cache holds
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kPrefetchLines = 16;
constexpr int kPasses = 3;

// One stream leaves a core's memory queues part empty, so several are read side by side.
template <int Streams>
void read_lines(const Line* lines, size_t count) {
  // The odd offset keeps the streams out of each other's cache sets.
  const size_t length = count / Streams - 67;
  Line sum = {};
  for (size_t i = 0; i < length; ++i) {
    for (int stream = 0; stream < Streams; ++stream) {
      __builtin_prefetch(lines + stream * length + i + kPrefetchLines);
      sum ^= lines[stream * length + i];
    }
  }
  [[maybe_unused]] volatile Line kept = sum;
}

template <int Streams>
double median_rate(const Line* lines, int threads) {
  const size_t share = kBytes / sizeof(Line) / threads;
  std::vector<double> rates;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> readers;
    for (int i = 0; i < threads; ++i) {
      readers.emplace_back(read_lines<Streams>, lines + i * share, share);
    }
    for (auto& reader : readers) reader.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rates.push_back(kBytes / seconds.count() / 1e9);
  }
  std::sort(rates.begin(), rates.end());
  return rates[kPasses / 2];
}

int main(int count, char** arguments) {
  const int threads = count == 2 ? std::atoi(arguments[1]) : 0;
  void* memory = std::aligned_alloc(kHugePage, kBytes);
  if (threads < 1 || !memory) {
    std::fputs("usage: read_bandwidth THREADS (needs 1 GiB of memory)\n", stderr);
    return 2;
  }
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::memset(memory, 1, kBytes);
  const auto* lines = static_cast<const Line*>(memory);
  std::printf("%.3f\n", std::max({median_rate<1>(lines, threads), median_rate<4>(lines, threads),
                                  median_rate<8>(lines, threads)}));
}
