// cuDNN calls packed sequences "ragged". A tensor claims to be (slots, heads, longest, d), but only the real tokens are
// in memory: a tensor of offsets says at which element each sequence starts, and a tensor of lengths where it ends.
#include "kernels/cuda/cudnn_graph.h"

#define CUDNN_FRONTEND_SKIP_JSON_LIB  // it is only for saving graphs, and is slow to compile
#include <cuda_runtime_api.h>
#include <cudnn_frontend.h>

#include <cmath>
#include <exception>
#include <thread>
#include <tuple>

namespace titanite::cuda {
namespace {

namespace fe = cudnn_frontend;
using fe::DataType_t;
using fe::graph::Graph;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

// The numbers by which a graph's tensors are given their addresses.
constexpr int64_t query_lengths_id = 1;
constexpr int64_t key_lengths_id = 2;
constexpr int64_t lse_id = 3;
constexpr int64_t first_operand_id = 10;
constexpr int64_t first_offsets_id = 20;

class GraphWriter {
public:
    GraphWriter(Graph& graph, const CudnnShape& shape) : graph_(graph), shape_(shape) {
        graph.set_io_data_type(DataType_t::BFLOAT16)
            .set_intermediate_data_type(DataType_t::FLOAT)
            .set_compute_data_type(DataType_t::FLOAT);
        for (int i = 0; i < forward_operands + (shape.packed_lse ? 1 : 0); i++)
            offsets_[i] = list(first_offsets_id + i, DataType_t::INT64, shape.slots + 1);
    }

    void forward() {
        const auto options = common_options<fe::graph::SDPA_attributes>().set_generate_stats(true);
        const auto [out, lse] = graph_.sdpa(input(0), input(1), input(2), options);
        as_operand(out, 3)->set_output(true);
        as_lse(lse)->set_output(true);
    }

    void backward() {
        auto options = common_options<fe::graph::SDPA_backward_attributes>();
        options.set_deterministic_algorithm(shape_.deterministic);
        if (shape_.tokens > 0) options.set_max_total_seq_len_q(shape_.tokens).set_max_total_seq_len_kv(shape_.tokens);
        const std::array<Node, 3> gradients =
            graph_.sdpa_backward(input(0), input(1), input(2), input(3), input(7), as_lse(blank()), options);
        for (int i = 0; i < 3; i++) as_operand(gradients[i], forward_operands + i)->set_output(true);
    }

private:
    template <class Options>
    Options common_options() {
        return Options()
            .set_attn_scale(1 / std::sqrt(static_cast<float>(shape_.head_size)))
            .set_causal_mask(shape_.causal)
            .set_padding_mask(true)
            .set_seq_len_q(list(query_lengths_id, DataType_t::INT32, shape_.slots))
            .set_seq_len_kv(list(key_lengths_id, DataType_t::INT32, shape_.slots));
    }

    Node blank() { return graph_.tensor(fe::graph::Tensor_attributes()); }
    Node input(int operand) { return as_operand(blank(), operand); }

    Node list(int64_t id, DataType_t type, int64_t count) {
        Node node = blank();
        node->set_uid(id).set_data_type(type).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1});
        return node;
    }

    Node as_operand(const Node& node, int operand) const {
        const int64_t d = shape_.padded_head_size();
        const int64_t stride = shape_.strides[operand % forward_operands];
        node->set_uid(first_operand_id + operand)
            .set_data_type(DataType_t::BFLOAT16)
            .set_dim({shape_.slots, shape_.heads_of(operand), shape_.longest, d})
            .set_stride({shape_.longest * stride, d, stride, 1})
            .set_ragged_offset(offsets_[operand % forward_operands]);
        return node;
    }

    // Packed, it must go token by token. Head by head it would compile too, and give gradients of zero.
    Node as_lse(const Node& node) const {
        const int64_t slot = shape_.heads * shape_.longest;
        node->set_uid(lse_id).set_data_type(DataType_t::FLOAT).set_dim({shape_.slots, shape_.heads, shape_.longest, 1});
        if (shape_.packed_lse) {
            node->set_stride({slot, 1, shape_.heads, 1}).set_ragged_offset(offsets_.back());
        } else {
            node->set_stride({slot, shape_.longest, 1, 1});
        }
        return node;
    }

    Graph& graph_;
    const CudnnShape& shape_;
    std::array<Node, forward_operands + 1> offsets_;
};

void check(cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS) throw RunError("{}", cudnnGetErrorString(status));
}

void check(fe::error_t&& status) {
    if (status.is_bad()) throw RunError("{}", status.get_message());
}

}  // namespace

int64_t Cudnn::version() { return static_cast<int64_t>(cudnnGetVersion()); }

// After an error nothing is freed, for the reason given in runtime.h.
Cudnn::~Cudnn() {
    if (std::uncaught_exceptions() > 0) {
        std::ignore = plans_.release();
        return;
    }
    plans_.reset();
    for (cudnnContext* handle : handles_) {
        if (handle != nullptr) cudnnDestroy(handle);
    }
}

cudnnContext* Cudnn::handle(int thread) {
    if (handles_[thread] == nullptr) {
        cudnnHandle_t created = nullptr;
        check(cudnnCreate(&created));
        check(cudnnSetStream(created, stream_));
        handles_[thread] = created;
    }
    return handles_[thread];
}

void Cudnn::prepare(const std::vector<CudnnShape>& shapes, int threads) {
    int gpu = 0;
    if (description_.empty()) cudaGetDevice(&gpu);
    threads = static_cast<int>(std::min<size_t>(threads, shapes.size()));
    handles_.resize(std::max<size_t>(handles_.size(), threads));
    std::vector<CudnnPlan> plans(shapes.size());
    {
        std::vector<std::jthread> compilers;
        for (int thread = 0; thread < threads; thread++) {
            compilers.emplace_back([&, thread] {
                if (description_.empty()) cudaSetDevice(gpu);
                for (size_t i = thread; i < shapes.size(); i += threads) plans[i] = compile(shapes[i], thread);
            });
        }
    }
    for (size_t i = 0; i < shapes.size(); i++) {
        if (plans[i].graph) plans_->try_emplace(shapes[i], std::move(plans[i]));  // a refusal shows if it is needed
    }
}

CudnnShape Cudnn::nearest(const CudnnShape& shape) const {
    for (auto entry = plans_->lower_bound(shape); entry != plans_->end(); ++entry) {
        CudnnShape wider = shape;
        wider.tokens = entry->first.tokens;
        if (wider == entry->first) return wider;
    }
    return shape;
}

const CudnnPlan& Cudnn::plan(const CudnnShape& shape) {
    const auto known = plans_->find(shape);
    return known != plans_->end() ? known->second : plans_->emplace(shape, compile(shape)).first->second;
}

// The frontend reports some failures by a status and others by an exception.
CudnnPlan Cudnn::compile(const CudnnShape& shape, int thread) try {
    CudnnPlan plan{std::make_shared<Graph>()};
    Graph& graph = plan.graph->set_sm_version(architecture_);
    GraphWriter writer(graph, shape);
    shape.backward ? writer.backward() : writer.forward();
    if (description_.empty()) {
        check(graph.build(handle(thread), {fe::HeurMode_t::A}));
    } else {
        const auto described = std::make_shared<fe::DeviceProperties>();
        check(described->deserialize({description_.c_str(), description_.c_str() + description_.size() + 1}));
        check(graph.set_device_properties(described).build({fe::HeurMode_t::A}));
    }
    check(graph.get_workspace_size(plan.workspace_bytes));
    return plan;
} catch (const std::exception& error) {
    return {nullptr, error.what()};
}

void Cudnn::run(const CudnnShape& shape, const CudnnAddresses& addresses) {
    std::unordered_map<int64_t, void*> by_id{
        {query_lengths_id, addresses.lengths}, {key_lengths_id, addresses.lengths}, {lse_id, addresses.lse}};
    for (int i = 0; i < shape.operands(); i++) by_id[first_operand_id + i] = addresses.operands[i];
    for (int i = 0; i < std::ssize(addresses.offsets); i++) by_id[first_offsets_id + i] = addresses.offsets[i];
    fe::error_t status = plans_->at(shape).graph->execute(handle(), by_id, addresses.workspace);
    if (status.is_bad())
        throw RunError("cuDNN failed while running attention: {}. Try --attention native", status.get_message());
}

}  // namespace titanite::cuda
