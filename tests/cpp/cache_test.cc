// What keys the plan cache, and what bounds it.

#include "api/cache.h"

#include <gtest/gtest.h>

#include <set>

#include "api/runtime.h"

namespace stridewise {
namespace {

Call addition(const Layout& input, double other = 1, std::byte* data = nullptr) {
  Call call(operator_named("add"));
  call.set_tensor(call.op.slot("input"), {input, data, &host()});
  call.set_number(call.op.slot("other"), Number::of_real(other));
  call.set_number(call.op.slot("alpha"), Number::of_real(other));
  call.complete();
  return call;
}

Call addition(int64_t count) { return addition(dense_layout(DType::F32, {count})); }

TEST(PlanCache, NumbersAndAddressesAreNotInTheKey) {
  const Layout layout = dense_layout(DType::F32, {2, 3});
  std::byte data[24];
  const auto plan = cached_plan(addition(layout));
  EXPECT_EQ(cached_plan(addition(layout)), plan);
  EXPECT_EQ(cached_plan(addition(layout, -2.5, data)), plan);
}

TEST(PlanCache, StructureAndSettingsAreInTheKey) {
  const Layout layout = dense_layout(DType::F32, {2, 3});
  std::vector<Call> calls;
  for (const Layout& other : {layout,
                              dense_layout(DType::F32, {3, 2}),
                              Layout{DType::I32, {2, 3}, {12, 4}},
                              {DType::F32, {2, 3}, {4, 8}}}) {
    calls.push_back(addition(other));
  }
  calls.emplace_back(addition(layout)).settings.threads += 1;
  calls.emplace_back(addition(layout)).settings.batch_invariant ^= true;
  if (current_settings().instruction_set != 0) {
    calls.emplace_back(addition(layout)).settings.instruction_set = 0;
  }
  for (const int axis : {0, 1}) {
    Call& call = calls.emplace_back(operator_named("softmax"));
    call.set_tensor(call.op.slot("input"), {layout, nullptr, &host()});
    call.set_number(call.op.slot("dim"), Number::of_integer(axis));
    call.complete();
  }
  std::set<std::shared_ptr<const Plan>> plans;
  for (const Call& call : calls) plans.insert(cached_plan(call));
  EXPECT_EQ(plans.size(), calls.size());
}

TEST(PlanCache, IsBoundedAndKeepsWhatIsInUse) {
  const auto busy = cached_plan(addition(1));
  const auto held = cached_plan(addition(2));
  std::vector<std::weak_ptr<const Plan>> plans;
  for (int i = 0; i < 8 * kPlanCacheCapacity; ++i) {
    plans.push_back(cached_plan(addition(3 + i)));
    ASSERT_EQ(cached_plan(addition(1)), busy);
  }
  const auto alive = std::ranges::count_if(plans, [](const auto& plan) { return !plan.expired(); });
  EXPECT_LT(alive, kPlanCacheCapacity);
  EXPECT_GT(alive, kPlanCacheCapacity * 3 / 4) << "growing sizes crowd into a few sets";
  EXPECT_EQ(held.use_count(), 1);
  EXPECT_EQ(held->largest_count(), 2);
}

TEST(PlanCache, AdmitsAPlanToKeepWhenItIsAskedForAgain) {
  const Call call = addition(987654);
  const auto first = plan_to_keep(call);
  EXPECT_EQ(first.use_count(), 1);
  const auto second = plan_to_keep(call);
  EXPECT_NE(second, first);
  EXPECT_EQ(plan_to_keep(call), second);
  EXPECT_EQ(cached_plan(call), second);
}

}  // namespace
}  // namespace stridewise
