// A value type that records what a formula does to it.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "engines/formula.h"
#include "engines/reduce_arity.h"

namespace stridewise::tracer {

struct Term;
using TermPointer = std::shared_ptr<const Term>;

struct Term {
  Node node;  // without its operands
  std::vector<TermPointer> operands;
};

TermPointer make_term(Primitive primitive, DType type, std::vector<TermPointer> operands);
TermPointer make_leaf(Primitive primitive, DType type, double real, int64_t integer);
// Lists the terms behind `results` in dependency order, equal ones once.
Expression linearise(const std::vector<TermPointer>& results);

struct Condition {
  TermPointer term;
};

template <class T>
struct Traced {
  using Lane = T;

  Traced() = default;
  explicit Traced(TermPointer from) : term(std::move(from)) {}
  template <class Constant>
  requires std::is_arithmetic_v<Constant>
  explicit Traced(Constant value) {
    const T lane = static_cast<T>(value);
    term = std::is_floating_point_v<T>
               ? make_leaf(Primitive::Constant, kDTypeOf<T>, static_cast<double>(lane), 0)
               : make_leaf(Primitive::Constant, kDTypeOf<T>, 0, static_cast<int64_t>(lane));
  }

  TermPointer term;
};

template <class T>
Traced<T> leaf(Primitive primitive, int64_t index) {
  return Traced<T>(make_leaf(primitive, kDTypeOf<T>, 0, index));
}

template <Primitive kPrimitive>
struct Recorder {
  template <class T, class... Rest>
  Traced<T> operator()(const Traced<T>& first, const Rest&... rest) const {
    return Traced<T>(make_term(kPrimitive, kDTypeOf<T>, {first.term, rest.term...}));
  }
};

inline constexpr Recorder<Primitive::Fma> fma;
inline constexpr Recorder<Primitive::Abs> abs;
inline constexpr Recorder<Primitive::Sqrt> sqrt;
inline constexpr Recorder<Primitive::Trunc> trunc;
inline constexpr Recorder<Primitive::Floor> floor;
inline constexpr Recorder<Primitive::Round> round;
inline constexpr Recorder<Primitive::CopySign> copy_sign;
inline constexpr Recorder<Primitive::ExponentOf> exponent_of;
inline constexpr Recorder<Primitive::SignificandOf> significand_of;
inline constexpr Recorder<Primitive::Max> max;
inline constexpr Recorder<Primitive::AtLeast> at_least;
inline constexpr Recorder<Primitive::AtMost> at_most;
inline constexpr Recorder<Primitive::PowerOfTwo> power_of_two;
inline constexpr Recorder<Primitive::Scale> scale;

template <class T>
Traced<T> operator+(const Traced<T>& a, const Traced<T>& b) {
  return Recorder<Primitive::Add>{}(a, b);
}
template <class T>
Traced<T> operator-(const Traced<T>& a, const Traced<T>& b) {
  return Recorder<Primitive::Subtract>{}(a, b);
}
template <class T>
Traced<T> operator*(const Traced<T>& a, const Traced<T>& b) {
  return Recorder<Primitive::Multiply>{}(a, b);
}
template <class T>
Traced<T> operator/(const Traced<T>& a, const Traced<T>& b) {
  return Recorder<Primitive::Divide>{}(a, b);
}
template <class T>
Traced<T> operator-(const Traced<T>& a) {
  return Recorder<Primitive::Negate>{}(a);
}
template <class T>
Condition operator<(const Traced<T>& a, const Traced<T>& b) {
  return {make_term(Primitive::Less, DType::Bool, {a.term, b.term})};
}
template <class T>
Condition equal(const Traced<T>& a, const Traced<T>& b) {
  return {make_term(Primitive::Equal, DType::Bool, {a.term, b.term})};
}
inline Condition operator&(const Condition& a, const Condition& b) {
  return {make_term(Primitive::And, DType::Bool, {a.term, b.term})};
}
inline Condition operator|(const Condition& a, const Condition& b) {
  return {make_term(Primitive::Or, DType::Bool, {a.term, b.term})};
}
inline Condition operator!(const Condition& a) {
  return {make_term(Primitive::Not, DType::Bool, {a.term})};
}
template <class T>
Traced<T> select(const Condition& condition, const Traced<T>& yes, const Traced<T>& no) {
  return Traced<T>(make_term(Primitive::Select, kDTypeOf<T>, {condition.term, yes.term, no.term}));
}
template <class T>
Traced<T> select_lazily(const Condition& condition, const auto& yes, const Traced<T>& no) {
  return Traced<T>(
      make_term(Primitive::SelectLazily, kDTypeOf<T>, {condition.term, yes().term, no.term}));
}
// For a map formula's condition on numbers alone. Only one side is computed.
template <class Yes, class No>
auto select_uniformly(const Condition& condition, const Yes& yes, const No& no) {
  return select_lazily(condition, yes, select_lazily(!condition, no, decltype(no())(0)));
}
template <class T, class... Rest>
Traced<T> out_of_line(const auto& function, const Traced<T>& first, const Rest&... rest) {
  return function(first, rest...);
}

template <class T, class Function, size_t... kIndex>
auto call_with_inputs(const Function& function, std::index_sequence<kIndex...> /*inputs*/) {
  return function(leaf<T>(Primitive::Input, kIndex)...);
}

template <class T>
Expression expression_of(const Traced<T>& result) {
  return linearise({result.term});
}
template <class T, size_t kCount>
Expression expression_of(const std::array<Traced<T>, kCount>& results) {
  std::vector<TermPointer> terms;
  terms.reserve(kCount);
  for (const Traced<T>& result : results) terms.push_back(result.term);
  return linearise(terms);
}

template <class F>
struct MapTracing {
  template <class T>
  static std::vector<Expression> trace() {
    constexpr auto kApply = &F::template apply<Traced<T>>;
    using Inputs = std::make_index_sequence<Arity<std::decay_t<decltype(kApply)>>::kInputs>;
    return {expression_of(call_with_inputs<T>(kApply, Inputs{}))};
  }
};

// The inputs of `merge` are the planes of both states, and those of `finish` the planes and then
// the scalars.
template <class F>
struct ReduceTracing {
  template <class T>
  static std::vector<Expression> trace() {
    using V = Traced<T>;
    Values<V, F::kPlanes> a;
    Values<V, F::kPlanes> b;
    for (int plane = 0; plane < F::kPlanes; ++plane) {
      a[plane] = leaf<T>(Primitive::Input, plane);
      b[plane] = leaf<T>(Primitive::Input, F::kPlanes + plane);
    }
    Values<V, F::kPlanes> lifted = a;
    if constexpr (kHasLift<F, V>) {
      lifted = call_with_inputs<T>(&F::template lift<V>,
                                   std::make_index_sequence<lift_parameters<F, V>()>{});
    }
    const auto finish = [&]<size_t... kScalar>(std::index_sequence<kScalar...>) {
      return F::template finish<V>(a, leaf<T>(Primitive::Input, F::kPlanes + kScalar)...);
    };
    return {expression_of(lifted), expression_of(F::template merge<V>(a, b)),
            expression_of(finish(std::make_index_sequence<kFinishScalars<F, V>>{})),
            expression_of(F::template identity<V>())};
  }
};

template <template <class> class Tracing, class F>
std::vector<Expression> trace_as(DType compute) {
  std::vector<Expression> expressions;
  with_compute_type(compute, [&]<class T>(T /*zero*/) {
    if constexpr (kCompiledFor<F, T>) expressions = Tracing<F>::template trace<T>();
  });
  return expressions;
}

template <class F>
inline constexpr Formula kMap{F::kInfo, 1, &trace_as<MapTracing, F>};
template <class F>
inline constexpr Formula kReduce{F::kInfo, F::kPlanes, &trace_as<ReduceTracing, F>};

}  // namespace stridewise::tracer
