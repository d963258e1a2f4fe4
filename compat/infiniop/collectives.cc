// The functions of infiniccl.h. With one rank, each collective is a copy.

#include <infiniccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <utility>
#include <vector>

#include "translation.h"

using namespace infini;  // NOLINT(google-build-using-namespace): the C names are global

struct InfinicclComm {
  struct Transfer {
    void* data;
    size_t bytes;
    void* stream;
  };

  Device device;
  int open_groups = 0;
  // A rank may send to itself. The two halves are paired, in order, when the outermost group ends.
  std::vector<Transfer> sends = {};
  std::vector<Transfer> receives = {};
};

namespace {

void require_parameter(bool holds) { require(holds, INFINI_STATUS_BAD_PARAM); }

void require_one_rank(int ranks) {
  require_parameter(ranks >= 1);
  require(ranks == 1, INFINI_STATUS_NOT_IMPLEMENTED);
}

size_t bytes_of(size_t count, infiniDtype_t dtype) {
  const size_t width = describe(dtype).bytes;
  require_parameter(count <= SIZE_MAX / width);
  return count * width;
}

bool is_known(infinicclReduceOp_t op) { return static_cast<unsigned>(op) <= INFINICCL_AVG; }

// `valid` says whether the collective's other arguments suit one rank.
infiniStatus_t pass_on(const void* send, void* receive, const size_t* count, infiniDtype_t dtype,
                       bool valid, infinicclComm_t comm, void* stream) {
  return guarded([&] {
    const Device device = required(comm)->device;
    require_parameter(valid);
    copy_bytes(device, receive, send, bytes_of(*required(count), dtype), stream);
  });
}

// Outside a group, a transfer to oneself would wait forever for its other half.
InfinicclComm::Transfer transfer(const void* data, size_t count, infiniDtype_t dtype, int peer,
                                 const InfinicclComm& comm, void* stream) {
  require_parameter(peer == 0 && comm.open_groups > 0);
  return {const_cast<void*>(count == 0 ? data : required(data)), bytes_of(count, dtype), stream};
}

// Later work on `waiting` runs after all that is now on `awaited`.
void order_streams(Device device, void* waiting, void* awaited) {
  if (waiting == awaited) return;
  sw_event* event = nullptr;
  check(sw_event_create(device.native(), &event));
  sw_status status = sw_event_record(event, awaited);
  if (status == SW_OK) status = sw_event_wait(event, waiting);
  sw_event_destroy(event);
  check(status);
}

}  // namespace

infiniStatus_t infinicclCommInitAll(infiniDevice_t device, infinicclComm_t* comms, int count,
                                    const int* device_ids) {
  return guarded([&] {
    require(comms != nullptr && device_ids != nullptr, INFINI_STATUS_NULL_POINTER);
    require_parameter(count >= 1);
    const Device first = existing_device(device, device_ids[0]);
    require_one_rank(count);
    comms[0] = new InfinicclComm{first};
  });
}

infiniStatus_t infinicclGetUniqueId(infinicclUniqueId_t* id) {
  return guarded([&] {
    static std::atomic<unsigned> issued = 0;
    *required(id) = {};
    std::snprintf(id->internal, sizeof(id->internal), "%d:%u", getpid(), issued++);
  });
}

infiniStatus_t infinicclCommInitRank(infinicclComm_t* comm, int ranks, infinicclUniqueId_t /*id*/,
                                     int rank) {
  return guarded([&] {
    required(comm);
    require_parameter(rank >= 0 && rank < ranks);
    require_one_rank(ranks);
    *comm = new InfinicclComm{current_device()};
  });
}

infiniStatus_t infinicclCommDestroy(infinicclComm_t comm) {
  delete comm;
  return INFINI_STATUS_SUCCESS;
}

infiniStatus_t infinicclGroupStart(infinicclComm_t comm) {
  return guarded([&] { ++required(comm)->open_groups; });
}

infiniStatus_t infinicclGroupEnd(infinicclComm_t comm) {
  return guarded([&] {
    require_parameter(required(comm)->open_groups > 0);
    if (--comm->open_groups > 0) return;
    const auto sends = std::exchange(comm->sends, {});
    const auto receives = std::exchange(comm->receives, {});
    const auto bytes = &InfinicclComm::Transfer::bytes;
    require_parameter(std::ranges::equal(sends, receives, {}, bytes, bytes));
    for (size_t i = 0; i < sends.size(); ++i) {
      order_streams(comm->device, receives[i].stream, sends[i].stream);
      copy_bytes(comm->device, receives[i].data, sends[i].data, sends[i].bytes, receives[i].stream);
      order_streams(comm->device, sends[i].stream, receives[i].stream);
    }
  });
}

infiniStatus_t infinicclSend(const void* send, size_t count, infiniDtype_t dtype, int peer,
                             infinicclComm_t comm, infinirtStream_t stream) {
  return guarded(
      [&] { required(comm)->sends.push_back(transfer(send, count, dtype, peer, *comm, stream)); });
}

infiniStatus_t infinicclRecv(void* receive, size_t count, infiniDtype_t dtype, int peer,
                             infinicclComm_t comm, infinirtStream_t stream) {
  return guarded([&] {
    required(comm)->receives.push_back(transfer(receive, count, dtype, peer, *comm, stream));
  });
}

infiniStatus_t infinicclAllReduce(void* send, void* receive, size_t count, infiniDtype_t dtype,
                                  infinicclReduceOp_t op, infinicclComm_t comm,
                                  infinirtStream_t stream) {
  return pass_on(send, receive, &count, dtype, is_known(op), comm, stream);
}

infiniStatus_t infinicclBroadcast(const void* send, void* receive, size_t count,
                                  infiniDtype_t dtype, int root, infinicclComm_t comm,
                                  infinirtStream_t stream) {
  return pass_on(send, receive, &count, dtype, root == 0, comm, stream);
}

infiniStatus_t infinicclAllGather(void* send, void* receive, size_t send_count, infiniDtype_t dtype,
                                  infinicclComm_t comm, infinirtStream_t stream) {
  return pass_on(send, receive, &send_count, dtype, true, comm, stream);
}

infiniStatus_t infinicclAllGatherV(void* send, void* receive, const size_t* receive_counts,
                                   int ranks, infiniDtype_t dtype, infinicclComm_t comm,
                                   infinirtStream_t stream) {
  return pass_on(send, receive, receive_counts, dtype, ranks == 1, comm, stream);
}

infiniStatus_t infinicclReduceScatter(void* send, void* receive, size_t receive_count,
                                      infiniDtype_t dtype, infinicclReduceOp_t op,
                                      infinicclComm_t comm, infinirtStream_t stream) {
  return pass_on(send, receive, &receive_count, dtype, is_known(op), comm, stream);
}

infiniStatus_t infinicclReduceScatterV(void* send, void* receive, const size_t* send_counts,
                                       int ranks, infiniDtype_t dtype, infinicclReduceOp_t op,
                                       infinicclComm_t comm, infinirtStream_t stream) {
  return pass_on(send, receive, send_counts, dtype, ranks == 1 && is_known(op), comm, stream);
}
