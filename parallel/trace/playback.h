// Plays all the ranks' dry runs against each other. That proves that their calls pair up and cannot deadlock, and
// finds when each would start and end.
//
// The proof takes the strictest view: a rank makes one call at a time, in the order of issue, and each blocks until all
// its partners are in the same call. What gets through that cannot hang where calls overlap or are buffered.
#pragma once

#include "parallel/trace/graph.h"
#include "parallel/trace/hardware.h"
#include "parallel/trace/host_traffic.h"

namespace titanite {

struct KernelTotal {
    const char* name;
    int64_t calls = 0;
    int64_t launches = 0;  // on a GPU, a call can be several
    int64_t flops = 0;
    int64_t bytes = 0;
    double seconds = 0;

    void operator+=(const KernelTotal& other) {
        calls += other.calls;
        launches += other.launches;
        flops += other.flops;
        bytes += other.bytes;
        seconds += other.seconds;
    }
};

// As little of a rank's step as playback needs, since a thousand of these must fit in memory.
struct Trace {
    struct Call {
        Op op;
        int group;
        bool is_exchange;
        bool crosses_hosts;
        int64_t input;         // in bytes, as are the next two
        int64_t sent;          // to other ranks
        int64_t across_hosts;  // of those
        double seconds;        // once all its partners are there
        // An exchange adds a hash for each message that it sends, and takes one away for each that it receives.
        uint64_t tally;
        int first_message;  // for a call between pairs of ranks
        int messages;

        bool is_collective() const { return op != Op::send && op != Op::recv && op != Op::send_recv; }
    };
    struct Message {
        int peer;
        bool is_send;
        int64_t bytes;
    };
    struct Event {
        double work;  // the seconds of all the kernels before it
        int call;
        bool is_wait;  // or else the call's start
    };

    int rank = 0;
    std::vector<NamedGroup> groups;
    std::vector<Call> calls;
    std::vector<Message> messages;
    std::vector<Event> events;
    std::vector<KernelTotal> kernels;  // the slowest first
    HostTraffic offload;
    double work = 0;           // the kernels' seconds, and their waits for offloaded tensors
    int64_t matmul_flops = 0;  // that MFU counts
    int64_t effort = 0;        // a rough count of what the dry run had to do
};

// Watches a dry run.
class Tracer final : public Watcher {
public:
    Tracer(Mesh& mesh, const Hardware& hardware, Transport transport)
        : mesh_(mesh), hardware_(hardware), transport_(transport), first_call_(mesh.device().calls) {}

    void before_kernel(const OpInfo& info) override;
    void before_call(const Call& call) override;
    void after_wait(int64_t number) override;

    Trace finish();

private:
    struct Known {
        const Group* group;
        int neighbours;  // members on this rank's host, itself included
    };

    int number_of(const Group& group);
    bool is_remote(int rank) const { return mesh_.layout().distance(mesh_.rank(), rank).first; }
    void cost_equal_parts(const Call& call, Trace::Call& traced) const;
    void cost_messages(const Call& call, Trace::Call& traced);

    Mesh& mesh_;
    const Hardware& hardware_;
    Transport transport_;
    int64_t first_call_;
    std::vector<Known> known_;
    Trace trace_;
    int64_t flops_ = 0;
};

struct PlayedCall {
    Span span;
    double stall = 0;  // for how long the kernels stood waiting for it
};

struct PlayedRank {
    std::vector<PlayedCall> calls;
    double end = 0;
};

enum class Wires {
    beside_kernels,  // as on a GPU
    when_waited,     // a CPU moves the bytes itself
    instant,         // which leaves only the waiting for other ranks' kernels
};

// A result for each trace. A rank that has no trace is taken never to be late. Calls that do not pair up, or that would
// hang, are a RunError.
std::vector<PlayedRank> play(const std::vector<Trace>& traces, Wires wires);

// Watches the same dry run again, and gives each kernel its time in the playback.
class Replay final : public Watcher {
public:
    Replay(const Device& device, const Hardware& hardware, const PlayedRank& played);

    void before_kernel(const OpInfo& info) override;
    void after_wait(int64_t number) override {
        now_ += played_.calls[number - first_call_].stall;
        stalled_ += played_.calls[number - first_call_].stall;
    }

    Times times;

private:
    const Hardware& hardware_;
    const PlayedRank& played_;
    int64_t first_call_;
    HostTraffic offload_;
    double now_ = 0;
    double stalled_ = 0;  // of that, for calls
};

}  // namespace titanite
