// Misuses of cuDNN. Each changes one thing in a sound backward over sequences of 3 and 2 tokens.
#include <cudnn_frontend.h>

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "kernels/cuda/runtime.h"
#include "tests/simt/cudnn_controls.h"
#include "tests/simt/faults/fault.h"

namespace titanite::simt {
namespace {

namespace fe = cudnn_frontend;
using fe::DataType_t;
using fe::graph::Node;

constexpr int64_t slots = 3;
constexpr int64_t heads = 2;
constexpr int64_t room = 1 << 16;  // bytes for each tensor

class Backward {
public:
    explicit Backward(bool packed_stats, int64_t longest = 128, int64_t d = 16) {
        cudnnCreate(&handle);
        cudnnSetStream(handle, stream_.get());
        graph.set_intermediate_data_type(DataType_t::FLOAT).set_compute_data_type(DataType_t::FLOAT);
        const Node offsets = token_offsets(heads * d);
        for (Node* node : {&q, &k, &v, &out, &dout}) *node = graph.tensor({});
        describe_ = [=, this](const Node& node) {
            place(node, DataType_t::BFLOAT16, {slots, heads, longest, d}, {longest * heads * d, d, heads * d, 1});
            node->set_ragged_offset(offsets);
        };
        for (const Node& node : {q, k, v, out, dout}) describe_(node);
        place(stats, DataType_t::FLOAT, {slots, heads, longest, 1}, {heads * longest, longest, 1, 1});
        if (packed_stats) pack_stats();
        options.set_attn_scale(0.25F).set_padding_mask(true).set_seq_len_q(lengths()).set_seq_len_kv(lengths());
        options.set_max_total_seq_len_q(5).set_max_total_seq_len_kv(5);
    }
    Backward(const Backward&) = delete;
    ~Backward() { cudnnDestroy(handle); }

    void pack_stats() { stats->set_stride({stats->strides[0], 1, heads, 1}).set_ragged_offset(token_offsets(heads)); }

    template <class T>
    void fill(const Node& node, const std::vector<T>& values) {
        std::memcpy(host_.get() + *node->uid * room, values.data(), values.size() * sizeof(T));
    }

    void run() {
        const std::array<Node, 3> gradients = graph.sdpa_backward(q, k, v, out, dout, stats, options);
        for (const Node& gradient : gradients) {
            describe_(gradient);
            gradient->set_output(true);
        }
        change_dq(*gradients[0]);
        int64_t bytes = 0;
        EXPECT(!graph.build(handle, {fe::HeurMode_t::A}).is_bad() && !graph.get_workspace_size(bytes).is_bad());
        const cuda::DeviceMemory workspace = cuda::allocate(bytes - workspace_shortfall);
        cuda::check(cudaMemcpyAsync(device_.get(), host_.get(), all_bytes, cudaMemcpyHostToDevice, stream_.get()),
                    "uploading");
        EXPECT(!graph.execute(handle, addresses, workspace.get()).is_bad());
        cuda::check(cudaStreamSynchronize(stream_.get()), "running");
    }

    cudnnHandle_t handle = nullptr;
    fe::graph::Graph graph;
    fe::graph::SDPA_backward_attributes options;
    Node q, k, v, out, dout;
    Node stats = graph.tensor({});
    std::unordered_map<int64_t, void*> addresses;
    std::function<void(fe::graph::Tensor_attributes&)> change_dq = [](auto& /*dq*/) {};
    int64_t workspace_shortfall = 0;

private:
    static constexpr int64_t all_bytes = 16 * room;

    // Gives it the next uid, and that room of memory, full of zeros.
    void place(const Node& node, DataType_t type, const std::vector<int64_t>& dims,
               const std::vector<int64_t>& strides) {
        const int64_t uid = placed_++;
        node->set_uid(uid).set_data_type(type).set_dim(dims).set_stride(strides);
        addresses[uid] = device_.get() + uid * room;
        std::memset(host_.get() + uid * room, 0, room);
    }

    template <class T>
    Node list(DataType_t type, const std::vector<T>& values) {
        Node node = graph.tensor({});
        place(node, type, {std::ssize(values), 1, 1, 1}, {1, 1, 1, 1});
        fill(node, values);
        return node;
    }
    Node lengths() { return list<int32_t>(DataType_t::INT32, {3, 2, 0}); }
    Node token_offsets(int64_t stride) {
        return list<int64_t>(DataType_t::INT64, {0, 3 * stride, 5 * stride, 5 * stride});
    }

    cuda::Stream stream_ = cuda::make_stream();
    cuda::DeviceMemory device_ = cuda::allocate(all_bytes);
    cuda::PinnedMemory host_ = cuda::allocate_pinned(all_bytes);
    std::function<void(const Node&)> describe_;
    int64_t placed_ = 0;
};

void add(const std::string& name, const char* symptom, void (*plant)(Backward&), const char* architecture = "90") {
    add_fault("cudnn: " + name, symptom, [=](bool planted) {
        setenv("TITANITE_SIMT_ARCH", architecture, 1);
        Backward backward(std::string_view(architecture) == "90");
        if (planted) plant(backward);
        backward.run();
    });
}

void add_faults_of_the_graph() {
    add("no scale", "the scale is not set", [](Backward& b) { b.options.scale.reset(); });
    add("no padding mask", "need the padding mask", [](Backward& b) { b.options.padding_mask = false; });
    add("sums in bf16", "must be FLOAT", [](Backward& b) { b.graph.compute_type = DataType_t::BFLOAT16; });
    add("Q in fp32", "Q must be bf16", [](Backward& b) { b.q->type = DataType_t::FLOAT; });
    add("stats in bf16", "Stats must be fp32", [](Backward& b) { b.stats->type = DataType_t::BFLOAT16; });
    add("lengths in int64", "must be int32", [](Backward& b) { b.options.key_lengths->type = DataType_t::INT64; });
    add("a token stride off 16 bytes", "no multiple of 16 bytes", [](Backward& b) {
        b.k->strides = {128 * 36, 16, 36, 1};
    });
    add("packed stats by head", "token-major", [](Backward& b) { b.stats->strides = {heads * 128, 128, 1, 1}; });
    add("no total", "max_total_seq_len is not set", [](Backward& b) { b.options.most_keys.reset(); });
    add("a gradient with gaps", "must be dense", [](Backward& b) {
        b.change_dq = [](auto& dq) { dq.strides = {128 * 96, 16, 96, 1}; };
    });
    add("a faulty version", "version 91001", [](Backward& /*b*/) { cudnn_controls().version = 91001; });
    add("the default stream", "default stream", [](Backward& b) { cudnnSetStream(b.handle, nullptr); });
    add(
        "packed stats on Ampere", "must be dense on sm_80", [](Backward& b) { b.pack_stats(); }, "80");
    add(
        "determinism on Ampere", "no deterministic", [](Backward& b) { b.options.deterministic = true; }, "80");
    add_fault("cudnn: a head of 72", "would be dropped",
              [](bool planted) { Backward(true, 128, planted ? 72 : 80).run(); });
}

void add_faults_of_the_values() {
    add("offsets in tokens", "do not count the elements", [](Backward& b) {
        b.fill<int64_t>(b.q->offsets, {0, 3, 5, 5});
    });
    add("an empty slot in the middle", "empty slot comes before", [](Backward& b) {
        b.fill<int32_t>(b.options.query_lengths, {3, 0, 2});
    });
    add("too small a total", "more than max_total_seq_len", [](Backward& b) { b.options.most_queries = 4; });
    add("a misaligned address", "not aligned to 16", [](Backward& b) {
        void*& address = b.addresses[*b.v->uid];
        address = static_cast<char*>(address) + 8;
    });
    add("no address", "no address is given for dO", [](Backward& b) { b.addresses.erase(*b.dout->uid); });
    add("too small a workspace", "runs past the end", [](Backward& b) { b.workspace_shortfall = 256; });
    add(
        "NaN in spare stats", "not finite",
        [](Backward& b) {
            b.fill<float>(b.stats, {0, 0, 0, NAN});
        },
        "80");
    add_fault("cudnn: too long a sequence", "a length of 3 is beyond",
              [](bool planted) { Backward(true, planted ? 2 : 3).run(); });
    add_fault("cudnn: very low scores in half a tile", "below -88.7", [](bool planted) {
        Backward backward(true, planted ? 192 : 256);
        backward.fill<float>(backward.stats, {-100});
        backward.run();
    });
}

const bool added = (add_faults_of_the_graph(), add_faults_of_the_values(), true);

}  // namespace
}  // namespace titanite::simt
