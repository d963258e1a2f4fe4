/* Stridewise's C interface. Operators and their arguments go by the names in docs/operators.md.
 *
 * A call that fails returns a status, leaves its outputs as they were, and keeps a message for
 * sw_last_error. Every function may be called from any thread. */
#ifndef STRIDEWISE_STRIDEWISE_H_
#define STRIDEWISE_STRIDEWISE_H_

#include <stddef.h>
#include <stdint.h>

#include "stridewise/dltensor.h"

#define SW_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  SW_OK = 0,
  SW_ERROR_VALUE = 1, /* a bad shape, overlap, attribute or pointer */
  SW_ERROR_TYPE = 2, /* a bad dtype, or an argument that is missing, unknown or of the wrong kind */
  SW_ERROR_INDEX = 3, /* an index or an axis out of range */
  SW_ERROR_MEMORY = 4,
  SW_ERROR_DEVICE = 5,
  SW_ERROR_INTERNAL = 6
} sw_status;

/* The message of this thread's latest failure; valid until its next one. */
SW_API const char* sw_last_error(void);
SW_API const char* sw_version(void);

/* --- Arguments */

typedef enum {
  SW_INPUT = 0,  /* a tensor that is only read */
  SW_OUTPUT = 1, /* a tensor that may be written */
  SW_REAL = 2,
  SW_INTEGER = 3,
  SW_BOOL = 4,
  SW_INTEGERS = 5,
  SW_TEXT = 6 /* a choice, or the name of a dtype */
} sw_kind;

/* What it points to is only read during the call that it is passed to. */
typedef struct {
  const char* name;
  int32_t kind; /* an sw_kind */
  union {
    const DLTensor* tensor;
    double real;
    int64_t integer; /* also a bool */
    const int64_t* integers;
    const char* text;
  } value;
  size_t count; /* of the integers */
} sw_argument;

/* NOLINTBEGIN(modernize-use-nullptr): this is C */
#define SW_DEFINE_ARGUMENT(function, argument_kind, type, member)    \
  static inline sw_argument function(const char* name, type value) { \
    sw_argument argument = {name, argument_kind, {NULL}, 0};         \
    argument.value.member = value;                                   \
    return argument;                                                 \
  }
SW_DEFINE_ARGUMENT(sw_input, SW_INPUT, const DLTensor*, tensor)
SW_DEFINE_ARGUMENT(sw_output, SW_OUTPUT, const DLTensor*, tensor)
SW_DEFINE_ARGUMENT(sw_real, SW_REAL, double, real)
SW_DEFINE_ARGUMENT(sw_integer, SW_INTEGER, int64_t, integer)
SW_DEFINE_ARGUMENT(sw_bool, SW_BOOL, int, integer)
SW_DEFINE_ARGUMENT(sw_text, SW_TEXT, const char*, text)
#undef SW_DEFINE_ARGUMENT

static inline sw_argument sw_integers(const char* name, const int64_t* values, size_t count) {
  sw_argument argument = {name, SW_INTEGERS, {NULL}, count};
  argument.value.integers = values;
  return argument;
}
/* NOLINTEND(modernize-use-nullptr) */

/* --- Running an operator */

/* Plans through the calling thread's cache, and runs with that thread's workspace. The outputs must
 * be among the arguments. The CPU has no streams: pass null, and the work is done on return. */
SW_API sw_status sw_call(const char* op, const sw_argument* arguments, size_t count, void* stream);

/* An operator bound to layouts, dtypes, a device and the settings in force. It is immutable, and
 * may run from many threads at once, each with a workspace of its own. */
typedef struct sw_plan sw_plan;

/* The tensors' addresses are not used. Outputs that are left out get their default layouts. Every
 * operator also takes the bool "batch_invariant". */
SW_API sw_status sw_plan_create(const char* op, const sw_argument* arguments, size_t count,
                                sw_plan** plan);
SW_API void sw_plan_destroy(sw_plan* plan);

/* Describes a tensor of the plan, such as "out". Its shape and strides belong to the plan. */
SW_API sw_status sw_plan_tensor(const sw_plan* plan, const char* name, DLTensor* tensor);
SW_API size_t sw_plan_workspace_size(const sw_plan* plan);
/* The text is valid until this thread's next call of this function. */
SW_API sw_status sw_plan_explain(const sw_plan* plan, const char** text);

/* Neither allocates nor synchronises.
 *
 * `data` has the address of each tensor's first element: the tensors in the order in which they
 * were given to sw_plan_create, then the outputs that were left out. `numbers` replace, for this
 * run, numbers of the plan such as "alpha" or "eps". The workspace may have any alignment. */
SW_API sw_status sw_plan_run(const sw_plan* plan, void* const* data, size_t data_count,
                             const sw_argument* numbers, size_t number_count, void* workspace,
                             size_t workspace_size, void* stream);

/* --- Operators, devices and settings */

/* These two give null past the end. */
SW_API const char* sw_operator_name(size_t index);
SW_API const char* sw_device_name(size_t index);

SW_API sw_status sw_device(const char* name, DLDevice* device);
/* Aligned to 64 bytes. */
SW_API sw_status sw_allocate(DLDevice device, size_t size, void** memory);
SW_API sw_status sw_free(DLDevice device, void* memory);

/* Settings apply to the plans made afterwards. */
SW_API sw_status sw_set_num_threads(int count);
SW_API sw_status sw_get_num_threads(int* count);
SW_API sw_status sw_set_batch_invariant(int on);
SW_API sw_status sw_set_instruction_set(const char* name);

#ifdef __cplusplus
}
#endif

#endif
