/* The dtype, shape and strides of a tensor. */
#ifndef STRIDEWISE_INFINIOP_TENSOR_DESCRIPTOR_H_
#define STRIDEWISE_INFINIOP_TENSOR_DESCRIPTOR_H_

#include "../infinicore.h"

typedef struct InfiniopTensorDescriptor* infiniopTensorDescriptor_t;

/* Both arrays are copied. Strides count elements; null means row-major. */
SW_INFINI_API infiniopCreateTensorDescriptor(infiniopTensorDescriptor_t* descriptor, size_t ndim,
                                             const size_t* shape, const ptrdiff_t* strides,
                                             infiniDtype_t dtype);
SW_INFINI_API infiniopDestroyTensorDescriptor(infiniopTensorDescriptor_t descriptor);

#endif
