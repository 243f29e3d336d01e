// Gives cpu_threads.hpp many launches on more threads than cores. Exits with 1 if a work-group does not run
// exactly once, or does not see the launch before it.
#include "../../kernels/runtime/cpu_threads.hpp"

constexpr int kGroups = 97;

// Arguments: the counts that the launch before wrote, this launch's, and the launch's number.
void count(const uint64_t* arguments, int first, int last) {
  const auto* before = reinterpret_cast<const int*>(arguments[0]);
  auto* own = reinterpret_cast<int*>(arguments[1]);
  for (int group = first; group < last; ++group) own[group] += before[0] == int(arguments[2]) ? 1 : 1000;
}

int main(int, char** words) {
  CpuThreads& threads = *new CpuThreads(std::stoi(words[1]));
  for (int launch = 0; launch < 20000; ++launch) {
    if (launch % 2000 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));  // The threads fall asleep.
    int before[1] = {launch}, own[kGroups] = {};
    const uint64_t arguments[] = {uint64_t(before), uint64_t(own), uint64_t(launch)};
    const int groups = launch * 7 % (kGroups + 1);
    threads.run(count, arguments, groups);
    for (int group = 0; group < kGroups; ++group)
      if (own[group] != (group < groups)) return 1;
  }
}
