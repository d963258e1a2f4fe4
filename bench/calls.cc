// The cost of a tiny call through the C interface.

#include <benchmark/benchmark.h>

#include <array>

#include "stridewise/stridewise.hpp"

namespace {

struct TinyAdd {
  std::array<float, 8> a{}, b{}, c{};
  int64_t extent = 8;
  DLTensor input{a.data(), sw::kCpu, 1, sw::kDTypeOf<float>, &extent, nullptr, 0};
  DLTensor other{b.data(), sw::kCpu, 1, sw::kDTypeOf<float>, &extent, nullptr, 0};
  DLTensor out{c.data(), sw::kCpu, 1, sw::kDTypeOf<float>, &extent, nullptr, 0};
  std::array<sw_argument, 3> arguments{sw_input("input", &input), sw_input("other", &other),
                                       sw_output("out", &out)};
};

void run_of_a_plan(benchmark::State& state) {
  TinyAdd add;
  sw_plan* plan = nullptr;
  sw::check(sw_plan_create("add", add.arguments.data(), add.arguments.size(), &plan));
  const std::array<void*, 3> data = {add.a.data(), add.b.data(), add.c.data()};
  while (state.KeepRunning()) {
    sw::check(sw_plan_run(plan, data.data(), data.size(), nullptr, 0, nullptr, 0, nullptr));
  }
  sw_plan_destroy(plan);
}

void call_through_the_cache(benchmark::State& state) {
  const TinyAdd add;
  while (state.KeepRunning()) {
    sw::check(sw_call("add", add.arguments.data(), add.arguments.size(), nullptr));
  }
}

void planning_a_new_size(benchmark::State& state) {
  TinyAdd add;
  while (state.KeepRunning()) {
    ++add.extent;
    sw_plan* plan = nullptr;
    sw::check(sw_plan_create("add", add.arguments.data(), add.arguments.size(), &plan));
    sw_plan_destroy(plan);
  }
}

BENCHMARK(run_of_a_plan);
BENCHMARK(call_through_the_cache);
BENCHMARK(planning_a_new_size);

}  // namespace

BENCHMARK_MAIN();
