// What the stand-in for cuDNN does on a stream: it judges the lengths and offsets, which the real library takes on
// trust, and computes attention one query at a time. Rows outside every sequence are left as they were.
#include "tests/simt/cudnn_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/dtype.h"
#include "tests/simt/simt.h"

namespace titanite::simt {
namespace {

using cudnn_frontend::DataType_t;
using Floats = std::vector<float>;

void* address_of(const Addresses& addresses, const Node& node, int64_t bytes, const std::string& name) {
    const auto found = addresses.find(*node->uid);
    require(found != addresses.end(), "cuDNN: no address is given for {}", name);
    require_device_memory(found->second, bytes, 16, "cuDNN's " + name);
    return found->second;
}

std::vector<int64_t> read_list(const Addresses& addresses, const Node& node, const std::string& name) {
    const int64_t count = node->dims[0];
    if (node->type == DataType_t::INT32) {
        const auto* values = static_cast<int32_t*>(address_of(addresses, node, 4 * count, name));
        return {values, values + count};
    }
    const auto* values = static_cast<int64_t*>(address_of(addresses, node, 8 * count, name));
    return {values, values + count};
}

std::vector<int64_t> read_lengths(const Addresses& addresses, const Node& node, int64_t longest) {
    std::vector<int64_t> lengths = read_list(addresses, node, "lengths");
    for (size_t slot = 0; slot < lengths.size(); slot++) {
        require(lengths[slot] >= 0 && lengths[slot] <= longest, "cuDNN: a length of {} is beyond the graph's {}",
                lengths[slot], longest);
        require(slot == 0 || lengths[slot] == 0 || lengths[slot - 1] > 0,
                "cuDNN: an empty slot comes before a full one");
    }
    return lengths;
}

// A tensor of the graph, at its address.
template <class T>
class View {
public:
    View(const Addresses& addresses, const Node& node, const std::vector<int64_t>& lengths, const std::string& name)
        : node_(node), lengths_(lengths) {
        const std::vector<int64_t>& strides = node->strides;
        int64_t extent = node->dims[0] * strides[0];
        if (node->offsets) {
            starts_ = read_list(addresses, node->offsets, "offsets of " + name);
            for (size_t slot = 0; slot < lengths.size(); slot++) {
                require(starts_[0] == 0 && starts_[slot + 1] - starts_[slot] == lengths[slot] * strides[2],
                        "cuDNN: the offsets of {} do not count the elements of the sequences before", name);
            }
            extent = std::max<int64_t>(0, starts_.back() - strides[2] + node->dims[1] * node->dims[3]);
        } else {
            for (int64_t slot = 0; slot < node->dims[0]; slot++) starts_.push_back(slot * strides[0]);
        }
        data_ = static_cast<T*>(address_of(addresses, node, extent * static_cast<int64_t>(sizeof(T)), name));
    }

    // One head of one sequence, as (length, d).
    Floats read(int64_t slot, int64_t head) const {
        Floats values(lengths_[slot] * node_->dims[3]);
        for (size_t i = 0; i < values.size(); i++) values[i] = widen(at(slot, head, i));
        return values;
    }
    void write(int64_t slot, int64_t head, const Floats& values) const {
        for (size_t i = 0; i < values.size(); i++) at(slot, head, i) = narrow<T>(values[i]);
    }

    T& at(int64_t slot, int64_t head, int64_t i) const {
        const int64_t d = node_->dims[3];
        return data_[starts_[slot] + head * node_->strides[1] + i / d * node_->strides[2] + i % d];
    }

private:
    Node node_;
    const std::vector<int64_t>& lengths_;
    std::vector<int64_t> starts_;
    T* data_;
};

// The tensor cores take p and ds in bf16, so a tolerance that passes here has met that rounding.
float as_bf16(float x) { return widen(narrow<Bf16>(x)); }

class Computation {
public:
    Computation(const AttentionGraph& graph, const Addresses& addresses)
        : graph_(graph),
          addresses_(addresses),
          d_(graph.head_size()),
          group_(graph.heads() / graph.k->dims[1]),
          scale_(*graph.options.scale),
          queries_(read_lengths(addresses, graph.options.query_lengths, graph.q->dims[2])),
          keys_(read_lengths(addresses, graph.options.key_lengths, graph.k->dims[2])),
          q_(addresses, graph.q, queries_, "Q"),
          k_(addresses, graph.k, keys_, "K"),
          v_(addresses, graph.v, keys_, "V"),
          out_(addresses, graph.out, queries_, "O"),
          stats_(addresses, graph.stats, queries_, "Stats") {
        for (int64_t slot = 0; slot < graph.slots(); slot++)
            require((queries_[slot] > 0) == (keys_[slot] > 0), "cuDNN: a slot has only queries or only keys");
    }

    void forward() const {
        for (int64_t slot = 0; slot < graph_.slots(); slot++) {
            for (int64_t head = 0; head < graph_.heads(); head++) forward(slot, head);
        }
    }

    void backward(int architecture) const {
        check_total(queries_, graph_.options.most_queries);
        check_total(keys_, graph_.options.most_keys);
        const View<Bf16> dout(addresses_, graph_.dout, queries_, "dO");
        const View<Bf16> dq(addresses_, graph_.dq, queries_, "dQ");
        const View<Bf16> dk(addresses_, graph_.dk, keys_, "dK");
        const View<Bf16> dv(addresses_, graph_.dv, keys_, "dV");
        for (int64_t slot = 0; slot < graph_.slots(); slot++) {
            for (int64_t key_head = 0; key_head < graph_.heads() / group_; key_head++) {
                Floats dk_sum(keys_[slot] * d_);
                Floats dv_sum(keys_[slot] * d_);
                for (int64_t head = key_head * group_; head < (key_head + 1) * group_; head++) {
                    check_stats(slot, head, architecture);
                    dq.write(slot, head, backward(slot, head, dout.read(slot, head), dk_sum, dv_sum));
                }
                dk.write(slot, key_head, dk_sum);
                dv.write(slot, key_head, dv_sum);
            }
        }
    }

private:
    static void check_total(const std::vector<int64_t>& lengths, std::optional<int64_t> most) {
        const int64_t total = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
        require(total <= most.value_or(total), "cuDNN: {} tokens are more than max_total_seq_len", total);
    }

    void check_stats(int64_t slot, int64_t head, int architecture) const {
        const int64_t longest = graph_.q->dims[2];
        for (int64_t t = queries_[slot]; t < longest && !graph_.stats->offsets; t++)
            require(std::isfinite(stats_.at(slot, head, t)), "cuDNN: a spare row of Stats is not finite");
        for (int64_t t = 0; t < queries_[slot] && architecture / 10 == 9 && longest % 128 == 64; t++) {
            require(!(stats_.at(slot, head, t) < -88.7F),
                    "cuDNN: Hopper's backward overflows on a log-sum-exp below -88.7 when S % 128 is 64");
        }
    }

    // cuDNN's causal mask starts from the first query, whatever the count of keys.
    int64_t visible(int64_t slot, int64_t t) const {
        return graph_.options.causal ? std::min(t + 1, keys_[slot]) : keys_[slot];
    }
    float dot(const Floats& a, int64_t a_row, const Floats& b, int64_t b_row) const {
        return std::inner_product(&a[a_row * d_], &a[a_row * d_] + d_, &b[b_row * d_], 0.0F);
    }
    void add(Floats& sum, int64_t sum_row, float weight, const Floats& x, int64_t x_row) const {
        for (int64_t i = 0; i < d_; i++) sum[sum_row * d_ + i] += weight * x[x_row * d_ + i];
    }

    void forward(int64_t slot, int64_t head) const {
        const Floats q = q_.read(slot, head);
        const Floats k = k_.read(slot, head / group_);
        const Floats v = v_.read(slot, head / group_);
        Floats out(q.size());
        Floats scores;
        for (int64_t t = 0; t < queries_[slot]; t++) {
            scores.resize(visible(slot, t));
            for (int64_t j = 0; j < std::ssize(scores); j++) scores[j] = scale_ * dot(q, t, k, j);
            const float top = *std::max_element(scores.begin(), scores.end());
            float total = 0;
            for (float& score : scores) total += score = std::exp(score - top);
            for (int64_t j = 0; j < std::ssize(scores); j++) add(out, t, as_bf16(scores[j]) / total, v, j);
            stats_.at(slot, head, t) = top + std::log(total);
        }
        out_.write(slot, head, out);
    }

    // Returns dq, and adds to dk and dv.
    Floats backward(int64_t slot, int64_t head, const Floats& dout, Floats& dk, Floats& dv) const {
        const Floats q = q_.read(slot, head);
        const Floats k = k_.read(slot, head / group_);
        const Floats v = v_.read(slot, head / group_);
        const Floats out = out_.read(slot, head);
        Floats dq(q.size());
        for (int64_t t = 0; t < queries_[slot]; t++) {
            const float lse = stats_.at(slot, head, t);
            const float expected = dot(dout, t, out, t);
            for (int64_t j = 0; j < visible(slot, t); j++) {
                const float p = std::exp(scale_ * dot(q, t, k, j) - lse);
                const float ds = as_bf16(scale_ * p * (dot(dout, t, v, j) - expected));
                add(dv, j, as_bf16(p), dout, t);
                add(dk, j, ds, q, t);
                add(dq, t, ds, k, j);
            }
        }
        return dq;
    }

    const AttentionGraph& graph_;
    const Addresses& addresses_;
    int64_t d_;
    int64_t group_;
    float scale_;
    std::vector<int64_t> queries_;
    std::vector<int64_t> keys_;
    View<Bf16> q_, k_, v_, out_;
    View<float> stats_;
};

}  // namespace

void AttentionGraph::compute(const Addresses& addresses, int architecture) const {
    const Computation computation(*this, addresses);
    is_backward() ? computation.backward(architecture) : computation.forward();
}

}  // namespace titanite::simt
