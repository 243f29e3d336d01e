// Prints how many GB a second THREADS threads can read from memory: the ceiling for decoding.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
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
constexpr size_t kPieceLines = (size_t{16} << 20) / sizeof(Line);
constexpr int kPasses = 3;

std::atomic<size_t> lines_read;

// One stream leaves a core's memory queues part empty, so several are read side by side.
template <int Streams, int PrefetchLines>
void read_piece(const Line* lines) {
  // The odd offset keeps the streams out of each other's cache sets.
  constexpr size_t length = kPieceLines / Streams - 67;
  Line sum = {};
  for (size_t i = 0; i < length; ++i) {
    for (int stream = 0; stream < Streams; ++stream) {
      __builtin_prefetch(lines + stream * length + i + PrefetchLines);
      sum ^= lines[stream * length + i];
    }
  }
  [[maybe_unused]] volatile Line kept = sum;
  lines_read += Streams * length;
}

template <int Streams, int PrefetchLines>
double median_rate(const Line* lines, int threads) {
  std::vector<double> rates;
  for (int pass = 0; pass < kPasses; ++pass) {
    // Threads take pieces as they go, so that a slow or busy core holds up no other.
    std::atomic<size_t> next = 0;
    const auto read = [&] {
      for (size_t first; (first = next.fetch_add(kPieceLines)) < kBytes / sizeof(Line);) {
        read_piece<Streams, PrefetchLines>(lines + first);
      }
    };
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> readers;
    for (int i = 1; i < threads; ++i) readers.emplace_back(read);
    read();
    for (auto& reader : readers) reader.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rates.push_back(lines_read.exchange(0) * sizeof(Line) / seconds.count() / 1e9);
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
  // Which pattern is fastest depends on the processor.
  std::printf("%.3f\n",
              std::max({median_rate<1, 64>(lines, threads), median_rate<4, 16>(lines, threads),
                        median_rate<8, 64>(lines, threads), median_rate<16, 64>(lines, threads)}));
}
