// cuDNN's compiled plans for attention over packed sequences. Only cudnn_graph.cpp sees cuDNN's own headers.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "kernels/cudnn_layout.h"

struct CUstream_st;
struct cudnnContext;

namespace cudnn_frontend::graph {
class Graph;
}

namespace titanite::cuda {

struct CudnnPlan {
    std::shared_ptr<cudnn_frontend::graph::Graph> graph;  // null if cuDNN declined
    std::string refusal;                                  // and then its reason
    int64_t workspace_bytes = 0;
};

// On the device, each on a multiple of 16 bytes. CudnnLayout describes them.
struct CudnnAddresses {
    std::array<void*, backward_operands> operands{};
    std::array<void*, forward_operands + 1> offsets{};
    void* lengths = nullptr;
    void* lse = nullptr;
    void* workspace = nullptr;
};

class Cudnn {
public:
    static int64_t version();  // 91900 for 9.19.0

    // For the current GPU, which is opened when the first plan is asked for.
    Cudnn(int architecture, CUstream_st* stream) : architecture_(architecture), stream_(stream) {}
    // For a GPU that is only described, in cuDNN's JSON. Its plans can be compiled but not run.
    Cudnn(int architecture, std::string description)
        : architecture_(architecture), description_(std::move(description)) {}
    Cudnn(const Cudnn&) = delete;
    ~Cudnn();

    // Compiled once for each shape.
    const CudnnPlan& plan(const CudnnShape& shape);
    void prepare(const std::vector<CudnnShape>& shapes, int threads);
    // That of a compiled plan which differs from `shape` at most by taking more tokens, or else `shape`.
    CudnnShape nearest(const CudnnShape& shape) const;
    void run(const CudnnShape& shape, const CudnnAddresses& addresses);

private:
    using Plans = std::map<CudnnShape, CudnnPlan>;

    CudnnPlan compile(const CudnnShape& shape, int thread = 0);
    cudnnContext* handle(int thread = 0);

    int architecture_;
    CUstream_st* stream_ = nullptr;
    std::string description_;
    std::vector<cudnnContext*> handles_{nullptr};  // threads cannot share one
    std::unique_ptr<Plans> plans_ = std::make_unique<Plans>();
};

}  // namespace titanite::cuda
