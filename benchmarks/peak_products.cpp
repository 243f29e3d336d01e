// Prints how many G products a second THREADS threads can compute and add up: the ceiling for prefill.
// TYPE is int8 or bfloat16. Each instruction that this CPU has for the type is timed in a loop that does nothing
// else, and the fastest counts.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

constexpr long kTurns = 20'000'000;
constexpr int kSums = 12;  // enough independent sums to hide an instruction's latency

// Defines a loop that applies INSTRUCTIONS to each sum, which is register number \i.
#define LOOP(name, INSTRUCTIONS)                                                                      \
  void name() {                                                                                       \
    long turns = kTurns;                                                                              \
    asm volatile("vzeroall\n1:\n.irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" INSTRUCTIONS "\n.endr\n"          \
                 "dec %0\njnz 1b\nvzeroupper"                                                         \
                 : "+r"(turns)                                                                        \
                 :                                                                                    \
                 : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",    \
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                             \
  }

// AVX2 needs a second instruction to add. Zen 3 spreads the two best over its pipes in pairs, as in a matmul.
LOOP(bytes_avx2, ".if \\i %% 2\nvbroadcastss (%%rsp), %%ymm14\n"
                 "vpmaddubsw %%ymm14, %%ymm12, %%ymm15\nvpmaddubsw %%ymm14, %%ymm13, %%ymm14\n"
                 "vpaddw %%ymm15, %%ymm\\i, %%ymm\\i\n.else\nvpaddw %%ymm14, %%ymm\\i, %%ymm\\i\n.endif")
LOOP(bytes_avx_vnni, "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm\\i")
LOOP(bytes_avx512, "vpdpbusd %%zmm14, %%zmm15, %%zmm\\i")
LOOP(floats_avx2, "vfmadd231ps %%ymm14, %%ymm15, %%ymm\\i")
LOOP(floats_avx512, "vfmadd231ps %%zmm14, %%zmm15, %%zmm\\i")
LOOP(pairs_avx512, "vdpbf16ps %%zmm14, %%zmm15, %%zmm\\i")

struct Loop {
  std::string type;
  bool is_supported;
  int products;  // for each sum in a turn
  void (*run)();
};

double median_rate(const Loop& loop, int threads) {
  std::vector<double> rates;
  for (int pass = 0; pass < 3; ++pass) {
    std::vector<double> each(threads);
    std::vector<std::thread> workers;
    for (double& rate : each) {
      workers.emplace_back([&loop, &rate] {
        const auto start = std::chrono::steady_clock::now();
        loop.run();
        const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
        rate = 1e-9 * kTurns * kSums * loop.products / seconds.count();
      });
    }
    for (auto& worker : workers) worker.join();
    rates.push_back(0);
    for (const double rate : each) rates.back() += rate;
  }
  std::sort(rates.begin(), rates.end());
  return rates[1];
}

int main(int count, char** arguments) {
  const int threads = count == 3 ? std::atoi(arguments[1]) : 0;
  const Loop loops[] = {
      {"int8", __builtin_cpu_supports("avx2") > 0, 32, bytes_avx2},
      {"int8", __builtin_cpu_supports("avxvnni") > 0, 32, bytes_avx_vnni},
      {"int8", __builtin_cpu_supports("avx512vnni") > 0, 64, bytes_avx512},
      {"bfloat16", __builtin_cpu_supports("fma") > 0, 8, floats_avx2},
      {"bfloat16", __builtin_cpu_supports("avx512f") > 0, 16, floats_avx512},
      {"bfloat16", __builtin_cpu_supports("avx512bf16") > 0, 32, pairs_avx512},
  };
  double best = 0;
  for (const Loop& loop : loops) {
    if (threads > 0 && loop.type == arguments[2] && loop.is_supported) {
      best = std::max(best, median_rate(loop, threads));
    }
  }
  if (best == 0) {
    std::fputs("usage: peak_products THREADS int8|bfloat16 (needs AVX2)\n", stderr);
    return 2;
  }
  std::printf("%.3f\n", best);
}
