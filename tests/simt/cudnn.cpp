// The stand-in for cuDNN: its handle, and the rules that a graph must keep.
//
// The real library compiles several graphs that break these rules, and then computes nonsense. Here all are rejected.
#include <cstring>

#include "tests/simt/cudnn_attention.h"
#include "tests/simt/cudnn_controls.h"
#include "tests/simt/region.h"
#include "tests/simt/runtime.h"

struct cudnnContext {
    int device = titanite::simt::current_device();
    cudaStream_t stream = nullptr;
};

namespace titanite::simt {
namespace {

using cudnn_frontend::DataType_t;
using Sizes = std::vector<int64_t>;

// Ampere's kernels, which sm_120 has too, keep scratch and stats for every slot at full length.
bool packs_scratch(int architecture) { return architecture / 10 != 8 && architecture / 10 != 12; }

void check_handle(cudnnHandle_t handle) {
    require(handle != nullptr && handle->device == current_device(), "cuDNN: the handle is not of the current GPU");
    require(handle->stream != nullptr, "cuDNN: the handle is on the default stream");
}

class Rules {
public:
    Rules(const AttentionGraph& graph, int architecture) : graph_(graph), architecture_(architecture) {}

    void check() {
        const auto& options = graph_.options;
        require(options.scale.has_value(), "cuDNN: the scale is not set, and would be 1");
        require(options.padding_mask && options.query_lengths && options.key_lengths,
                "cuDNN: ragged tensors need the padding mask and both lengths");
        check_operand(graph_.q, "Q", graph_.q, false);
        check_operand(graph_.k, "K", graph_.k, false);
        check_operand(graph_.v, "V", graph_.k, false);
        check_operand(graph_.out, "O", graph_.q, !graph_.is_backward());
        require(graph_.k->dims[0] == graph_.slots() && graph_.k->dims[3] == graph_.head_size(),
                "cuDNN: Q and K differ in slots or head size");
        require(graph_.heads() % graph_.k->dims[1] == 0, "cuDNN: query heads are no multiple of key heads");
        for (const Node& lengths : {options.query_lengths, options.key_lengths}) {
            check_list(lengths, "lengths", graph_.slots());
            require(lengths->type == DataType_t::INT32, "cuDNN: lengths must be int32");
        }
        check_stats();
        check_version();
        if (graph_.is_backward()) check_backward();
    }

private:
    void check_node(const Node& node, const char* name) {
        require(node->dims.size() == 4 && node->strides.size() == 4, "cuDNN: {} needs 4 dims and 4 strides", name);
        for (const int64_t size : node->dims) require(size > 0, "cuDNN: {} has a dimension of {}", name, size);
        require(node->uid.has_value(), "cuDNN: {} has no uid", name);
        require(by_uid_.emplace(*node->uid, node).first->second == node, "cuDNN: {} has another tensor's uid", name);
    }

    void check_list(const Node& node, const char* name, int64_t count) {
        check_node(node, name);
        require(node->dims == Sizes{count, 1, 1, 1} && node->strides[0] == 1, "cuDNN: {} must be a list of {}", name,
                count);
    }

    void check_offsets(const Node& node, const char* name) {
        require(node->offsets != nullptr, "cuDNN: {} has no ragged offsets", name);
        check_list(node->offsets, "ragged offsets", node->dims[0] + 1);
        require(node->offsets->type == DataType_t::INT32 || node->offsets->type == DataType_t::INT64,
                "cuDNN: ragged offsets must be integers");
    }

    void check_operand(const Node& node, const char* name, const Node& like, bool is_output) {
        check_node(node, name);
        check_offsets(node, name);
        const int64_t d = node->dims[3];
        const int64_t token = node->strides[2];
        require(node->type == DataType_t::BFLOAT16, "cuDNN: {} must be bf16", name);
        require(node->dims == like->dims, "cuDNN: {} has the wrong dimensions", name);
        require(node->is_output == is_output, "cuDNN: {} must {}be marked as an output", name, is_output ? "" : "not ");
        require(d % 8 == 0, "cuDNN: a head of {} is no multiple of 8", d);
        require(token % 8 == 0, "cuDNN: the token stride of {} is no multiple of 16 bytes", name);
        require(node->strides == Sizes{node->dims[2] * token, d, token, 1} && token >= node->dims[1] * d,
                "cuDNN: the strides of {} are not those of packed tokens", name);
    }

    void check_stats() {
        const Node& stats = graph_.stats;
        check_node(stats, "Stats");
        const int64_t heads = graph_.heads();
        const int64_t longest = graph_.q->dims[2];
        require(stats->type == DataType_t::FLOAT, "cuDNN: Stats must be fp32");
        require(stats->dims == Sizes{graph_.slots(), heads, longest, 1}, "cuDNN: Stats has the wrong dimensions");
        require(stats->is_output != graph_.is_backward(), "cuDNN: Stats is an output of the forward alone");
        if (packs_scratch(architecture_)) {
            check_offsets(stats, "Stats");
            require(stats->strides == Sizes{heads * longest, 1, heads, 1}, "cuDNN: packed Stats must be token-major");
        } else {
            require(!stats->offsets && stats->strides == Sizes{heads * longest, longest, 1, 1},
                    "cuDNN: Stats must be dense on sm_{}", architecture_);
        }
    }

    void check_version() const {
        const int64_t version = cudnn_controls().version;
        const bool is_grouped_backward = graph_.is_backward() && graph_.heads() != graph_.k->dims[1];
        const int64_t oldest = !packs_scratch(architecture_) ? 91801 : is_grouped_backward ? 90600 : 90000;
        require(version >= oldest && version != 91000 && version != 91001, "cuDNN: version {} cannot do this", version);
    }

    void check_backward() {
        const auto& options = graph_.options;
        const int64_t d = graph_.head_size();
        check_operand(graph_.dout, "dO", graph_.q, false);
        check_operand(graph_.dq, "dQ", graph_.q, true);
        check_operand(graph_.dk, "dK", graph_.k, true);
        check_operand(graph_.dv, "dV", graph_.k, true);
        for (const Node& gradient : {graph_.dq, graph_.dk, graph_.dv}) {
            require(gradient->strides[2] == gradient->dims[1] * d,
                    "cuDNN: gradients must be dense, since the workspace inherits their strides");
        }
        require(graph_.q->dims[2] > 1, "cuDNN: the backward refuses a longest sequence of 1");
        require(d <= (architecture_ / 10 == 9 ? 256 : 128), "cuDNN: a head of {} is too large for the backward", d);
        if (packs_scratch(architecture_)) {
            require(options.most_queries && options.most_keys, "cuDNN: max_total_seq_len is not set");
            require(d % 16 == 0, "cuDNN: with a head of {}, max_total_seq_len would be dropped", d);
        } else {
            require(!options.deterministic, "cuDNN: there is no deterministic backward on sm_{}", architecture_);
        }
    }

    const AttentionGraph& graph_;
    int architecture_;
    std::unordered_map<int64_t, Node> by_uid_;
};

// The large terms of what the real plans ask for.
int64_t workspace_of(const AttentionGraph& graph, int architecture) {
    const int64_t descriptors = 256 * graph.slots();
    if (!graph.is_backward()) return descriptors;
    const int64_t longest = graph.q->dims[2];
    const int64_t tokens = packs_scratch(architecture) ? *graph.options.most_queries : graph.slots() * longest;
    const int64_t sums = graph.heads() == graph.k->dims[1] ? 1 : 3;
    const bool keeps_scores = graph.options.deterministic && architecture / 10 == 9;
    return descriptors + 4 * tokens * graph.heads() * (sums * graph.head_size() + 1) +
           (keeps_scores ? 2 * graph.slots() * graph.heads() * longest * longest : 0);
}

}  // namespace

CudnnControls& cudnn_controls() {
    static CudnnControls controls;
    return controls;
}

}  // namespace titanite::simt

namespace cudnn_frontend {

using namespace titanite::simt;

error_t DeviceProperties::deserialize(const std::vector<uint8_t>& /*description*/) {
    reject("cuDNN: only the real library takes a described GPU");
}

namespace graph {

std::array<Node, 2> Graph::sdpa(const Node& q, const Node& k, const Node& v, const SDPA_attributes& options) {
    require(options.generate_stats, "cuDNN: the forward is not asked for Stats");
    SDPA_backward_attributes common;
    common.set_attn_scale(options.scale).set_causal_mask(options.causal).set_padding_mask(options.padding_mask);
    common.set_seq_len_q(options.query_lengths).set_seq_len_kv(options.key_lengths);
    attention_ = std::make_shared<AttentionGraph>(AttentionGraph{common, q, k, v, tensor({}), tensor({})});
    return {attention_->out, attention_->stats};
}

std::array<Node, 3> Graph::sdpa_backward(const Node& q, const Node& k, const Node& v, const Node& out, const Node& dout,
                                         const Node& stats, const SDPA_backward_attributes& options) {
    attention_ = std::make_shared<AttentionGraph>(
        AttentionGraph{options, q, k, v, out, stats, tensor({}), tensor({}), tensor({}), dout});
    return {attention_->dq, attention_->dk, attention_->dv};
}

error_t Graph::build(cudnnHandle_t handle, const std::vector<HeurMode_t>& modes) {
    check_handle(handle);
    const int actual = titanite::simt::architecture();
    require(attention_ && !modes.empty() && !workspace_bytes_, "cuDNN: there is nothing to build");
    require(architecture.value_or(actual) == actual, "cuDNN: the graph is for another GPU");
    require(intermediate_type == DataType_t::FLOAT && compute_type == DataType_t::FLOAT,
            "cuDNN: the intermediate and compute types must be FLOAT");
    Rules(*attention_, actual).check();
    {
        const titanite::simt::Lock lock(titanite::simt::runtime_mutex());
        titanite::simt::log_call("allocate", "a cuDNN plan");
        cudnn_controls().builds++;
    }
    if (cudnn_controls().declines) return {"no engine takes this graph"};
    workspace_bytes_ = workspace_of(*attention_, actual) + cudnn_controls().extra_workspace_bytes;
    return {};
}

error_t Graph::build(const std::vector<HeurMode_t>& /*modes*/) { reject("cuDNN: a graph is built without a handle"); }

error_t Graph::get_workspace_size(int64_t& bytes) const {
    require(workspace_bytes_.has_value(), "cuDNN: the graph is not built");
    bytes = *workspace_bytes_;
    return {};
}

error_t Graph::execute(cudnnHandle_t handle, Addresses& addresses, void* workspace) const {
    check_handle(handle);
    require(workspace_bytes_.has_value(), "cuDNN: the graph is not built");
    require_live_memory({workspace, *workspace_bytes_}, 16, "cuDNN's workspace");
    CudnnControls& controls = cudnn_controls();
    (attention_->is_backward() ? controls.backwards : controls.forwards)++;
    if (attention_->options.deterministic) controls.deterministic_backwards++;
    enqueue(
        handle->stream, "cuDNN attention",
        [graph = attention_, addresses, workspace, bytes = *workspace_bytes_, gpu = titanite::simt::architecture()] {
            // Before and after, to spoil both an input and an output that overlaps it.
            std::memset(workspace, 0xff, bytes);
            graph->compute(addresses, gpu);
            std::memset(workspace, 0xff, bytes);
        });
    return {};
}

}  // namespace graph
}  // namespace cudnn_frontend

size_t cudnnGetVersion() { return titanite::simt::cudnn_controls().version; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
    return status == CUDNN_STATUS_SUCCESS ? "CUDNN_STATUS_SUCCESS" : "CUDNN_STATUS_INTERNAL_ERROR";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
    *handle = new cudnnContext;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
    delete handle;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}
