/* An operator bound to a device and to tensors' layouts. It needs neither the handle nor the tensor
 * descriptors that it was created from. */
#ifndef STRIDEWISE_INFINIOP_OPERATOR_DESCRIPTOR_H_
#define STRIDEWISE_INFINIOP_OPERATOR_DESCRIPTOR_H_

#include <stdbool.h>

#include "handle.h"
#include "tensor_descriptor.h"

struct InfiniopDescriptor;

SW_INFINI_API infiniopGetDescriptorDeviceType(const struct InfiniopDescriptor* descriptor,
                                              infiniDevice_t* device);
SW_INFINI_API infiniopGetDescriptorDeviceId(const struct InfiniopDescriptor* descriptor, int* id);

#endif
