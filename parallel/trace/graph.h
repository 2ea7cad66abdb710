// One rank's step as a graph: every kernel and every call between ranks, in the order of issue.
//
// Two nodes depend on each other if they touch the same elements of one allocation, and at least one of them writes.
// Memory that the arena hands out again is a new allocation, so reuse makes no false edge. The host's arithmetic is not
// seen, so whatever follows a download depends on it.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "kernels/clock.h"
#include "kernels/traffic.h"
#include "parallel/trace/calls.h"

namespace titanite {

struct Span {  // in seconds since the step began
    double start = 0;
    double end = 0;
};

// Each in the order of issue.
struct Times {
    std::vector<Span> kernels;
    std::vector<Span> calls;
};

// A collective is one node. A call between pairs of ranks is a node for each message that is not empty.
struct Node {
    Op op = Op::kernel;
    std::string kernel;
    std::string layer;
    std::string pass;
    int micro_batch = -1;
    int half = 0;
    std::vector<int> deps;
    int64_t flops = 0;
    bool is_matmul = false;  // or attention
    int64_t bytes = 0;       // a call's input, or what arrives; all that a kernel reads and writes
    int group = -1;          // among the graph's
    int peer = -1;
    std::string stream;
    Span time;

    bool is_kernel() const { return op == Op::kernel; }
    bool is_message() const { return op == Op::send || op == Op::recv; }
    std::string action() const { return is_kernel() ? kernel : name_of(op); }
    std::string name() const { return layer.empty() ? action() : layer + "/" + action(); }
};

struct NamedGroup {
    std::string name;
    std::vector<int> ranks;
};

struct Graph {
    int rank = 0;
    std::string role;
    bool measured = false;  // if not, its times are estimates
    std::vector<NamedGroup> groups;
    std::vector<Node> nodes;
};

// Builds the graph of all that it watches.
class Recorder final : public Watcher {
public:
    explicit Recorder(Mesh& mesh) : mesh_(mesh) {}

    void before_kernel(const OpInfo& info) override;
    void before_call(const Call& call) override;
    void after_call(const Transfer* /*transfer*/) override { in_call_ = false; }

    Graph finish(const Times& times, bool measured);

private:
    // A rectangle of an allocation, in bytes.
    struct Access {
        int64_t offset, rows, width, stride;
        int node;
        bool is_write;

        int64_t end() const { return offset + (rows - 1) * stride + width; }
        bool overlaps(const Access& other) const;
        bool covers(const Access& other) const;
    };

    void add(Node node, int event, const std::vector<const Tensor*>& read, const std::vector<const Tensor*>& written);
    void touch(const Tensor& tensor, bool is_write);
    int number_of(const Group& group);

    Mesh& mesh_;
    Graph graph_;
    std::vector<const Group*> groups_;
    std::vector<int> events_;  // for each node, the number of its kernel or call
    int kernels_ = 0;
    int calls_ = 0;
    int last_download_ = -1;
    bool in_call_ = false;  // a link may download what it sends, and that is a part of the call
    std::unordered_map<int64_t, std::vector<Access>> accesses_;  // that still matter, by allocation
};

std::unique_ptr<Clock> clock_of(Device& device);

// Measures all that it watches. A call over MPI lasts until it has been waited for, since only then is it known to be
// done.
class Timer final : public Watcher {
public:
    explicit Timer(Device& device);

    void before_kernel(const OpInfo& info) override;
    void after_kernel() override;
    void before_call(const Call& call) override;
    void after_call(const Transfer* transfer) override;
    void after_wait(int64_t number) override;

    Times finish();

private:
    struct Marks {
        int start;
        int end = -1;
        CUstream_st* stream = nullptr;
    };

    std::unique_ptr<Clock> clock_;
    int64_t first_call_;
    bool in_call_ = false;
    std::vector<Marks> kernels_;
    std::vector<Marks> calls_;
};

}  // namespace titanite
