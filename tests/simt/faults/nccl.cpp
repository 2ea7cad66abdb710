// Misuses of NCCL. Each runs on ranks that are forked before CUDA starts, and that share one GPU as hosts of their own.
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "tests/simt/faults/fault.h"
#include "tests/simt/faults/floats.h"

namespace titanite::simt {
namespace {

using Ids = std::array<ncclUniqueId, 2>;

// A barrier that NCCL knows nothing of, like MPI's. Each rank closes its copy of a pipe's writing end, or dies.
std::array<int, 2> barrier;

void meet_on_hosts() {
    close(barrier[1]);
    char byte = 0;
    if (read(barrier[0], &byte, 1) != 0) throw std::runtime_error("the barrier failed");
}

struct Rank {
    Rank(int number, int ranks, const Ids& shared_ids) : rank(number), size(ranks), ids(shared_ids) {}
    Rank(const Rank&) = delete;
    ~Rank() {
        for (ncclComm_t communicator : communicators) ncclCommDestroy(communicator);
    }

    ncclComm_t join() {
        ncclComm_t communicator = nullptr;
        if (ncclCommInitRank(&communicator, size, ids.at(communicators.size()), rank) != ncclSuccess)
            throw std::runtime_error(ncclGetLastError(nullptr));
        return communicators.emplace_back(communicator);
    }

    void sum(ncclComm_t communicator, int64_t count = 4) const {
        ncclAllReduce(x, x, count, ncclFloat, ncclSum, communicator, stream);
    }

    // Passes the first half of x on to the next rank, and takes the second half from the one before.
    void shift(ncclComm_t communicator, int64_t send_count = 2, int64_t receive_count = 2) const {
        ncclSend(x, send_count, ncclFloat, (rank + 1) % size, communicator, stream);
        ncclRecv(x + 2, receive_count, ncclFloat, (rank + size - 1) % size, communicator, stream);
    }

    void shift_in_group(ncclComm_t communicator, int64_t send_count = 2, int64_t receive_count = 2) const {
        ncclGroupStart();
        shift(communicator, send_count, receive_count);
        ncclGroupEnd();
    }

    void expect(const std::vector<float>& wanted) const { values.expect(wanted, stream); }

    int rank;
    int size;
    Ids ids;
    std::vector<ncclComm_t> communicators;
    cuda::Stream own_stream = cuda::make_stream();
    cudaStream_t stream = own_stream.get();
    float base = 10.0F * rank;
    Floats values{{base + 1, base + 2, base + 3, base + 4}, stream};
    float* x = values.data();
};

// In a child this returns, or throws, to main() like any other fault.
bool add(const char* name, const char* symptom, int ranks, void (*body)(Rank&, bool planted)) {
    return add_fault(std::string("nccl: ") + name, symptom, [=](bool planted) {
        Ids ids;
        for (ncclUniqueId& id : ids) ncclGetUniqueId(&id);
        setenv("TITANITE_SIMT_STREAMS", "late", 1);
        setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
        if (pipe(barrier.data()) != 0) throw std::runtime_error("no pipe");
        for (int number = 0; number < ranks; number++) {
            if (fork() != 0) continue;
            setenv("NCCL_HOSTID", std::to_string(number).c_str(), 1);
            Rank rank(number, ranks, ids);
            return body(rank, planted);
        }
        close(barrier[1]);
        int succeeded = 0;
        for (int status = 0; wait(&status) > 0;) succeeded += status == 0;
        if (succeeded != ranks) throw std::runtime_error("a rank failed");
    });
}

const bool mismatches[] = {
    add("counts differ", "ncclAllReduce of 3 x float32", 2,
        [](Rank& r, bool planted) {
            r.sum(r.join(), planted && r.rank == 1 ? 3 : 4);
            r.expect({12, 14, 16, 18});
        }),

    add("collectives differ", "the ranks disagree", 2,
        [](Rank& r, bool planted) {
            ncclComm_t all = r.join();
            const auto gather = [&] { ncclAllGather(r.x + 2 * r.rank, r.x, 2, ncclFloat, all, r.stream); };
            gather();
            r.sum(all);
            planted&& r.rank == 1 ? r.sum(all, 2) : gather();
            r.expect({2, 4, 26, 28});
        }),

    add("operators differ", "by min", 2,
        [](Rank& r, bool planted) {
            ncclAllReduce(r.x, r.x, 4, ncclFloat, planted && r.rank == 1 ? ncclMin : ncclMax, r.join(), r.stream);
            r.expect({11, 12, 13, 14});
        }),

    add("roots differ", "from root 0", 2,
        [](Rank& r, bool planted) {
            ncclBroadcast(r.x, r.x, 4, ncclFloat, planted ? r.rank : 1, r.join(), r.stream);
            r.expect({11, 12, 13, 14});
        }),

    add("a send is longer than its receive", "the ranks disagree", 2,
        [](Rank& r, bool planted) {
            r.shift_in_group(r.join(), 2, planted ? 1 : 2);
            r.expect({r.base + 1, r.base + 2, 11 - r.base, 12 - r.base});
        }),
};

const bool hangs[] = {
    add("sends round a ring without a group", "deadlock", 3,
        [](Rank& r, bool planted) {
            ncclComm_t all = r.join();
            r.shift_in_group(all);
            planted ? r.shift(all) : r.shift_in_group(all);
            const float before = 10.0F * ((r.rank + 2) % 3);
            r.expect({r.base + 1, r.base + 2, before + 1, before + 2});
        }),

    add("communicators in different orders", "deadlock", 2,
        [](Rank& r, bool planted) {
            std::array both = {r.join(), r.join()};
            for (ncclComm_t communicator : both) r.sum(communicator);
            if (planted && r.rank == 1) std::swap(both[0], both[1]);
            for (ncclComm_t communicator : both) r.sum(communicator);
            r.expect({96, 112, 128, 144});
        }),

    add("only one side skips an empty message", "deadlock", 2,
        [](Rank& r, bool planted) {
            ncclComm_t all = r.join();
            if (r.rank == 0) r.sum(all, 0);  // whereas an empty collective may be skipped
            if (r.rank == 0 || !planted) r.shift_in_group(all, 0, 0);
        }),

    add("a first use blocks a host that its peer waits for", "TITANITE_SIMT_TIMEOUT", 2,
        [](Rank& r, bool planted) {
            if (planted) setenv("TITANITE_SIMT_TIMEOUT", "0.2", 1);
            ncclComm_t all = r.join();
            if (planted && r.rank == 1) meet_on_hosts();
            r.sum(all);
            if (!planted || r.rank == 0) meet_on_hosts();
        }),

    add("a peer ends early", "it has ended", 2,
        [](Rank& r, bool planted) {
            ncclComm_t all = r.join();
            if (planted && r.rank == 1) _exit(0);
            r.sum(all);
        }),

    add("a send to oneself outside a group", "must be in one group", 1,
        [](Rank& r, bool planted) {
            planted ? r.shift(r.join()) : r.shift_in_group(r.join());
            r.expect({1, 2, 1, 2});
        }),
};

const bool wrong_answers[] = {
    add("a collective does not wait for the computation", "wrong answer", 2,
        [](Rank& r, bool planted) {
            ncclComm_t all = r.join();
            const cuda::Stream compute = cuda::make_stream();
            const cuda::Event ready = cuda::make_event();
            const Floats late({1, 2, 3, 4}, compute.get());
            cuda::record(ready, compute.get());
            if (!planted) cuda::wait(r.stream, ready);
            ncclAllReduce(late.data(), r.x, 4, ncclFloat, ncclSum, all, r.stream);
            r.expect({2, 4, 6, 8});
        }),

    add("an event is recorded before the group ends", "wrong answer", 2,
        [](Rank& r, bool planted) {
            ncclComm_t all = r.join();
            const cuda::Stream compute = cuda::make_stream();
            const cuda::Event done = cuda::make_event();
            ncclGroupStart();
            r.sum(all);
            if (planted) cuda::record(done, r.stream);
            ncclGroupEnd();
            if (!planted) cuda::record(done, r.stream);
            cuda::wait(compute.get(), done);
            r.values.expect({12, 14, 16, 18}, compute.get());
        }),

    add("relying on the order of a sum", "depends on its order", 3,
        [](Rank& r, bool planted) {
            constexpr int count = 1 << 17;  // more than a socket holds
            const float large = planted ? 1e9F : 1e3F;
            const Floats terms(std::vector<float>(count, std::array{large, -large, 1.0F}[r.rank]), r.stream);
            ncclAllReduce(terms.data(), terms.data(), count, ncclFloat, ncclSum, r.join(), r.stream);
            if (terms.read(r.stream) != std::vector<float>(count, 1))
                throw std::runtime_error("it depends on its order");
        }),
};

const bool bad_calls[] = {
    add("in place at another rank's part", "not in place", 2,
        [](Rank& r, bool planted) {
            ncclReduceScatter(r.x, r.x + (planted ? 0 : 2 * r.rank), 2, ncclFloat, ncclSum, r.join(), r.stream);
            r.expect(r.rank == 0 ? std::vector<float>{12, 14, 3, 4} : std::vector<float>{11, 12, 16, 18});
        }),

    add("a gather counts the whole instead of a part", "ncclAllGather's receive buffer", 2,
        [](Rank& r, bool planted) {
            const Floats whole({0, 0, 0, 0}, r.stream);
            ncclAllGather(r.x, whole.data(), planted ? 4 : 2, ncclFloat, r.join(), r.stream);
            whole.expect({1, 2, 11, 12}, r.stream);
        }),

    add("a first message when the tensors have all the memory", "out of memory", 2,
        [](Rank& r, bool planted) {
            ncclComm_t communicator = r.join();
            const auto swap = [&] {
                ncclGroupStart();
                r.shift(communicator);
                if (ncclGroupEnd() != ncclSuccess) throw std::runtime_error(ncclGetLastError(nullptr));
                cudaStreamSynchronize(r.stream);
            };
            if (!planted) swap();
            size_t free = 0, total = 0;
            void* arena = nullptr;
            cudaMemGetInfo(&free, &total);
            cudaMalloc(&arena, free - total / 1000);
            swap();
        }),

    add("two ranks on one GPU", "on one GPU", 2,
        [](Rank& r, bool planted) {
            if (planted) unsetenv("NCCL_HOSTID");
            r.join();
        }),

    add("the launch order is asked for too late", "NCCL_LAUNCH_ORDER_IMPLICIT", 2,
        [](Rank& r, bool planted) {
            if (planted) unsetenv("NCCL_LAUNCH_ORDER_IMPLICIT");
            r.join();
            setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
            r.join();
        }),

    add("a split with a collective outstanding", "ncclCommSplit is a hidden synchronisation", 3,
        [](Rank& r, bool planted) {
            ncclComm_t all = r.join();
            r.sum(all);
            if (!planted) r.expect({33, 36, 39, 42});
            ncclComm_t part = nullptr;  // ranks 2 and 0, in that order, and rank 1 alone
            ncclCommSplit(all, r.rank % 2, -r.rank, &part, nullptr);
            r.communicators.push_back(part);
            const Floats owner({r.base}, r.stream);
            ncclBroadcast(owner.data(), owner.data(), 1, ncclFloat, 0, part, r.stream);
            owner.expect({r.rank == 1 ? 10.0F : 20.0F}, r.stream);
        }),
};

}  // namespace
}  // namespace titanite::simt
