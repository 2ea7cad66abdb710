// The one operation of a graph in the stand-in for cuDNN.
#pragma once

#include <cudnn_frontend.h>

namespace titanite::simt {

using cudnn_frontend::graph::Node;
using Addresses = std::unordered_map<int64_t, void*>;

struct AttentionGraph {
    bool is_backward() const { return dq != nullptr; }
    int64_t slots() const { return q->dims[0]; }
    int64_t heads() const { return q->dims[1]; }
    int64_t head_size() const { return q->dims[3]; }

    // Reads the device's memory, and so must be called from a stream. It first judges what only the values can show.
    void compute(const Addresses& addresses, int architecture) const;

    cudnn_frontend::graph::SDPA_backward_attributes options;  // a forward sets only the common ones
    Node q, k, v, out, stats;
    Node dq, dk, dv, dout;
};

}  // namespace titanite::simt
