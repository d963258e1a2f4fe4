/* A handle stands for the device that was current when it was created. */
#ifndef STRIDEWISE_INFINIOP_HANDLE_H_
#define STRIDEWISE_INFINIOP_HANDLE_H_

#include "../infinicore.h"

typedef struct InfiniopHandle* infiniopHandle_t;

SW_INFINI_API infiniopCreateHandle(infiniopHandle_t* handle);
SW_INFINI_API infiniopDestroyHandle(infiniopHandle_t handle);

#endif
