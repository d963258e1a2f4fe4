#include "backends/cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>

namespace stridewise::cpu {
namespace {

// A forked child has none of the pool's threads, and libgomp would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

int default_threads() { return omp_get_max_threads(); }

void run_in_parallel(int threads, int64_t tasks, Schedule schedule, RangeFunction function,
                     const void* context) {
  if (forked) return function(context, 0, tasks, 0);
  std::atomic<int64_t> next = 0;
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    if (schedule == Schedule::Even) {
      const int team = omp_get_num_threads();  // smaller inside a caller's own parallel region
      const auto start = [&](int64_t t) { return tasks / team * t + std::min(t, tasks % team); };
      function(context, start(thread), start(thread + 1), thread);
    } else {
      for (int64_t task = next++; task < tasks; task = next++) {
        function(context, task, task + 1, thread);
      }
    }
  }
}

}  // namespace stridewise::cpu
