// A stand-in for as much of cuDNN's frontend as attention over packed sequences uses, under the frontend's own names.
// These classes only record what they are told. tests/simt/cudnn*.cpp judges it and computes.
#pragma once

#include <cudnn.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace titanite::simt {
struct AttentionGraph;
}

namespace cudnn_frontend {

enum class DataType_t { NOT_SET, FLOAT, BFLOAT16, INT32, INT64 };
enum class HeurMode_t { A };

struct [[nodiscard]] error_t {
    bool is_bad() const { return !message.empty(); }
    std::string get_message() const { return message; }

    std::string message;
};

class DeviceProperties {
public:
    error_t deserialize(const std::vector<uint8_t>& description);
};

namespace graph {

// A field, and the frontend's function that sets it.
// NOLINTBEGIN(bugprone-macro-parentheses): Self is a type
#define SIMT_OPTION(Self, setter, field, ...) \
    __VA_ARGS__ field{};                      \
    Self& setter(const __VA_ARGS__& value) {  \
        field = value;                        \
        return static_cast<Self&>(*this);     \
    }
// NOLINTEND(bugprone-macro-parentheses)

struct Tensor_attributes {
    SIMT_OPTION(Tensor_attributes, set_uid, uid, std::optional<int64_t>)
    SIMT_OPTION(Tensor_attributes, set_data_type, type, DataType_t)
    SIMT_OPTION(Tensor_attributes, set_dim, dims, std::vector<int64_t>)
    SIMT_OPTION(Tensor_attributes, set_stride, strides, std::vector<int64_t>)
    SIMT_OPTION(Tensor_attributes, set_ragged_offset, offsets, std::shared_ptr<Tensor_attributes>)
    SIMT_OPTION(Tensor_attributes, set_output, is_output, bool)
};
using Node = std::shared_ptr<Tensor_attributes>;

template <class Self>
struct CommonOptions {  // NOLINT(bugprone-crtp-constructor-accessibility)
    SIMT_OPTION(Self, set_attn_scale, scale, std::optional<float>)
    SIMT_OPTION(Self, set_causal_mask, causal, bool)
    SIMT_OPTION(Self, set_padding_mask, padding_mask, bool)
    SIMT_OPTION(Self, set_seq_len_q, query_lengths, Node)
    SIMT_OPTION(Self, set_seq_len_kv, key_lengths, Node)
};

struct SDPA_attributes : CommonOptions<SDPA_attributes> {
    SIMT_OPTION(SDPA_attributes, set_generate_stats, generate_stats, bool)
};

struct SDPA_backward_attributes : CommonOptions<SDPA_backward_attributes> {
    SIMT_OPTION(SDPA_backward_attributes, set_deterministic_algorithm, deterministic, bool)
    SIMT_OPTION(SDPA_backward_attributes, set_max_total_seq_len_q, most_queries, std::optional<int64_t>)
    SIMT_OPTION(SDPA_backward_attributes, set_max_total_seq_len_kv, most_keys, std::optional<int64_t>)
};

class Graph {
public:
    SIMT_OPTION(Graph, set_io_data_type, io_type, DataType_t)
    SIMT_OPTION(Graph, set_intermediate_data_type, intermediate_type, DataType_t)
    SIMT_OPTION(Graph, set_compute_data_type, compute_type, DataType_t)
    SIMT_OPTION(Graph, set_sm_version, architecture, std::optional<int>)
    SIMT_OPTION(Graph, set_device_properties, described, std::shared_ptr<const DeviceProperties>)

    Node tensor(const Tensor_attributes& attributes) { return std::make_shared<Tensor_attributes>(attributes); }
    std::array<Node, 2> sdpa(const Node& q, const Node& k, const Node& v, const SDPA_attributes& options);
    std::array<Node, 3> sdpa_backward(const Node& q, const Node& k, const Node& v, const Node& out, const Node& dout,
                                      const Node& stats, const SDPA_backward_attributes& options);

    error_t build(cudnnHandle_t handle, const std::vector<HeurMode_t>& modes);
    error_t build(const std::vector<HeurMode_t>& modes);
    error_t get_workspace_size(int64_t& bytes) const;
    error_t execute(cudnnHandle_t handle, std::unordered_map<int64_t, void*>& addresses, void* workspace) const;

private:
    std::shared_ptr<titanite::simt::AttentionGraph> attention_;
    std::optional<int64_t> workspace_bytes_;  // known once it is built
};

#undef SIMT_OPTION

}  // namespace graph
}  // namespace cudnn_frontend
