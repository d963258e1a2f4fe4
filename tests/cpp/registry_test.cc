// What the rest of the library assumes of every operator's declaration.

#include <gtest/gtest.h>

#include <set>

#include "core/error.h"
#include "ops/operator.h"

namespace stridewise {
namespace {

TEST(Registry, NamesAreSortedAndUnique) {
  ASSERT_FALSE(operators().empty());
  std::string previous;
  for (const Operator& op : operators()) {
    EXPECT_LT(previous, op.name);
    EXPECT_EQ(&operator_named(op.name), &op);
    previous = op.name;
  }
  EXPECT_THROW(operator_named("ad"), Error);
  EXPECT_THROW(operator_named("zzz"), Error);
}

TEST(Registry, SchemasAreWellFormed) {
  for (const Operator& op : operators()) {
    SCOPED_TRACE(op.name);
    EXPECT_FALSE(op.doc.empty());
    EXPECT_TRUE(op.lower);
    EXPECT_LE(std::ssize(op.parameters), kMaxParameters);
    std::set<std::string> names = {"batch_invariant", "stream"};  // the interfaces add these
    bool after_output = false;
    bool writes = false;
    for (const Parameter& parameter : op.parameters) {
      SCOPED_TRACE(parameter.name);
      EXPECT_TRUE(names.insert(parameter.name).second);
      EXPECT_TRUE(parameter.alias.empty() || names.insert(parameter.alias).second);
      EXPECT_EQ(&op.parameters[op.slot(parameter.name)], &parameter);
      if (parameter.role != Role::Integers) {
        EXPECT_EQ(parameter.role == Role::Choice, !parameter.choices.empty());
      }
      writes |= parameter.is_written();
      EXPECT_TRUE(!after_output || parameter.role == Role::Output);
      after_output |= parameter.role == Role::Output;
    }
    EXPECT_TRUE(writes);
  }
}

}  // namespace
}  // namespace stridewise
