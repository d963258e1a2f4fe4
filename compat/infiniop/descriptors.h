// What lies behind InfiniOP's descriptors, and how one operator becomes a plan of Stridewise's.
#pragma once

#include <infiniop.h>

#include <array>
#include <initializer_list>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "translation.h"

namespace infini {

inline constexpr int kMaxRank = 16;  // Stridewise's
inline constexpr int kMaxTensors = 8;
inline constexpr int kMaxOptions = 5;

}  // namespace infini

// Operators, and not its own creation, refuse a bad dtype or a rank over kMaxRank.
struct InfiniopTensorDescriptor {
  infiniDtype_t dtype;
  int rank;
  int64_t shape[infini::kMaxRank];
  int64_t strides[infini::kMaxRank];

  // A negative axis counts from the end.
  int64_t extent(int axis) const;
  bool has_shape_of(const InfiniopTensorDescriptor& other) const;
  void insert_axis(int axis, int64_t extent, int64_t stride);
  void erase_axis(int axis);
  void move_axis(int from, int to);
};

namespace infini {

using Tensor = InfiniopTensorDescriptor;

struct PlanDeleter {
  void operator()(sw_plan* plan) const { sw_plan_destroy(plan); }
};

struct Plan {
  std::unique_ptr<sw_plan, PlanDeleter> handle;
  size_t workspace_bytes = 0;
  size_t tensors = 0;
};

// One of an operator's tensors, by its name in Stridewise.
struct Role {
  constexpr Role(const char* parameter = nullptr,
                 infiniStatus_t status = INFINI_STATUS_NULL_POINTER)
      : name(parameter), if_null(status) {}

  const char* name;
  infiniStatus_t if_null;  // success for an optional tensor, which must be the last
};

using Roles = std::array<Role, kMaxTensors>;

// The arguments of sw_plan_create. Its arrays are not cleared: engines make one for every token.
struct Request {
  Request(const char* op, const Roles& roles, Device device,
          std::initializer_list<const Tensor*> given);

  Tensor& operator[](int index) { return tensors[index]; }
  std::span<Tensor> all() { return {tensors.data(), tensor_count}; }
  void add(sw_argument option) { options[option_count++] = option; }
  // Copies the list, so a copy of the request must not outlive this one.
  void add(const char* name, std::span<const int64_t> integers);
  Plan plan() const;

  const char* op;
  const Roles& roles;
  Device device;
  size_t tensor_count = 0;
  size_t option_count = 0;
  std::array<Tensor, kMaxTensors> tensors;
  std::array<sw_argument, kMaxOptions> options;
  std::array<std::array<int64_t, kMaxRank>, kMaxOptions> lists;
};

// Stands for the size of the workspace in the calls that take none.
inline constexpr size_t kNoWorkspaceArgument = SIZE_MAX;

// What every operator's run is given.
struct Launch {
  std::array<const void*, kMaxTensors> data;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
};

// For the operators whose runs need more than one plan, or the layouts themselves.
struct Variants {
  explicit Variants(const Request& given) : request(given) {}

  const Request request;  // before it was adapted
  std::mutex mutex;
  std::map<std::pair<size_t, bool>, Plan> plans;  // by topk and norm
};

}  // namespace infini

struct InfiniopHandle {
  infini::Device device;
};

struct InfiniopDescriptor {
  const void* mapping;  // that created it
  infini::Device device;
  infini::Plan plan;
  std::unique_ptr<infini::Variants> variants;

  void run(const infini::Launch& launch, std::span<const sw_argument> numbers = {}) const {
    run(plan, launch, numbers);
  }
  void run(const infini::Plan& chosen, const infini::Launch& launch,
           std::span<const sw_argument> numbers) const;
};

namespace infini {

using Descriptor = InfiniopDescriptor;

infiniStatus_t get_workspace_size(const Descriptor* descriptor, size_t* size);
infiniStatus_t destroy(Descriptor* descriptor);

// Any extras repeat those of the descriptor's creation.
inline constexpr auto run_as_planned = [](const Descriptor& descriptor, const Launch& launch,
                                          auto... /*extras*/) { descriptor.run(launch); };

// One of InfiniOP's operators in Stridewise's terms.
template <class Adapt, class Run = decltype(run_as_planned)>
struct Mapping {
  const char* op;  // null if there is none
  Roles roles;
  // Takes a Request and the creation's extras. It checks what Stridewise would let pass, adds
  // options and rearranges layouts.
  Adapt adapt;
  // Takes the Descriptor, a Launch and the run's extras.
  Run launch = run_as_planned;
  bool has_variants = false;

  template <class... Extras>
  infiniStatus_t create(infiniopHandle_t handle, Descriptor** descriptor,
                        std::initializer_list<const Tensor*> tensors, Extras... extras) const {
    return guarded([&] {
      require(op != nullptr, INFINI_STATUS_NOT_IMPLEMENTED);
      required(descriptor);
      Request request(op, roles, required(handle)->device, tensors);
      auto variants = has_variants ? std::make_unique<Variants>(request) : nullptr;
      adapt(request, extras...);
      *descriptor = new Descriptor{this, request.device, request.plan(), std::move(variants)};
    });
  }

  template <class... Extras>
  infiniStatus_t run(const Descriptor* descriptor, const Launch& given, Extras... extras) const {
    return guarded([&] {
      require(op != nullptr, INFINI_STATUS_NOT_IMPLEMENTED);
      require(required(descriptor)->mapping == this, INFINI_STATUS_BAD_PARAM);
      launch(*descriptor, given, extras...);
    });
  }
};

template <class Adapt>
Mapping(const char*, Roles, Adapt) -> Mapping<Adapt>;
template <class Adapt, class Run>
Mapping(const char*, Roles, Adapt, Run, bool = false) -> Mapping<Adapt, Run>;

}  // namespace infini
