#include "parallel/trace/graph.h"

#include <algorithm>

#include "kernels/host_memory.h"
#include "parallel/interleaving.h"

namespace titanite {
namespace {

std::vector<const Tensor*> present(const TensorList& list) {
    std::vector<const Tensor*> tensors;
    std::copy_if(list.begin(), list.end(), std::back_inserter(tensors),
                 [](const Tensor* tensor) { return tensor != nullptr && *tensor; });
    return tensors;
}

std::vector<const Tensor*> tensors_of(std::span<const Message> messages) {
    std::vector<const Tensor*> tensors;
    for (const Message& message : messages) tensors.push_back(&message.tensor);
    return tensors;
}

}  // namespace

// A rank without tokens has the same edges as one with some, so empty tensors count as overlapping each other.
bool Recorder::Access::overlaps(const Access& other) const {
    if (width == 0 || other.width == 0) return width == other.width;
    if (end() <= other.offset || other.end() <= offset) return false;
    if (stride != other.stride || rows == 1) return true;
    const int64_t shift = ((other.offset - offset) % stride + stride) % stride;  // of its columns from these
    return shift < width || shift + other.width > stride;
}

bool Recorder::Access::covers(const Access& other) const {
    if (width == 0 || other.width == 0) return width == other.width;
    if (other.offset < offset || other.end() > end()) return false;
    return rows == 1 || (stride == other.stride && (other.offset - offset) % stride + other.width <= width);
}

void Recorder::before_kernel(const OpInfo& info) {
    if (in_call_) return;
    add({.kernel = info.name,
         .flops = info.flops,
         .is_matmul = info.is_matmul,
         .bytes = bytes_moved(info),
         .stream = "kernels"},
        kernels_++, present(info.reads), present(info.writes));
    if (const HostCopy* copy = HostCopy::in(info); copy != nullptr && !copy->is_wait)
        graph_.nodes.back().bytes = copy->on_host.bytes();
    if (graph_.nodes.back().kernel == "download") last_download_ = static_cast<int>(graph_.nodes.size()) - 1;
}

// An exchange's messages say exactly what it reads and writes.
void Recorder::before_call(const Call& call) {
    in_call_ = true;
    const int event = calls_++;
    Node node{.op = op_of(call), .group = number_of(call.group)};
    node.stream = graph_.groups[node.group].name;
    if (call.is_collective()) {
        node.bytes = input_bytes(call);
        if (call.is_exchange) return add(node, event, tensors_of(call.sends), tensors_of(call.receives));
        return add(node, event, present(call.info.reads), present(call.info.writes));
    }
    for (const bool is_send : {true, false}) {
        for (const auto& [member, tensor] : is_send ? call.sends : call.receives) {
            if (tensor.size() == 0) continue;
            node.op = is_send ? Op::send : Op::recv;
            node.peer = call.group.ranks()[member];
            node.bytes = tensor.bytes();
            is_send ? add(node, event, {&tensor}, {}) : add(node, event, {}, {&tensor});
        }
    }
}

void Recorder::add(Node node, int event, const std::vector<const Tensor*>& read,
                   const std::vector<const Tensor*>& written) {
    const Label& label = mesh_.device().label;
    node.layer = label.block;
    node.pass = label.pass;
    node.micro_batch = label.micro_batch;
    node.half = Interleaving::running_half();
    std::vector<int>& deps = graph_.nodes.emplace_back(std::move(node)).deps;
    events_.push_back(event);
    for (const Tensor* tensor : read) touch(*tensor, false);
    for (const Tensor* tensor : written) touch(*tensor, true);
    std::sort(deps.begin(), deps.end());
    deps.erase(std::unique(deps.begin(), deps.end()), deps.end());
    if (last_download_ > (deps.empty() ? -1 : deps.back())) deps.push_back(last_download_);
}

void Recorder::touch(const Tensor& tensor, bool is_write) {
    const int node = static_cast<int>(graph_.nodes.size()) - 1;
    const int64_t size = size_of(tensor.dtype());
    const Access access =
        tensor.contiguous() || tensor.size() == 0
            ? Access{tensor.offset(), 1, tensor.bytes(), tensor.bytes(), node, is_write}
            : Access{tensor.offset(), tensor.rows(), tensor.columns() * size, tensor.stride() * size, node, is_write};
    std::vector<Access>& earlier = accesses_[tensor.allocation().number];
    for (const Access& other : earlier) {
        if (other.node != node && (is_write || other.is_write) && access.overlaps(other))
            graph_.nodes.back().deps.push_back(other.node);
    }
    if (is_write) std::erase_if(earlier, [&](const Access& other) { return access.covers(other); });
    earlier.push_back(access);
}

int Recorder::number_of(const Group& group) {
    const auto number = static_cast<int>(std::find(groups_.begin(), groups_.end(), &group) - groups_.begin());
    if (number == std::ssize(groups_)) {
        groups_.push_back(&group);
        graph_.groups.push_back({name_of(group, mesh_), group.ranks()});
    }
    return number;
}

Graph Recorder::finish(const Times& times, bool measured) {
    EXPECT(std::ssize(times.kernels) == kernels_ && std::ssize(times.calls) == calls_);
    for (size_t i = 0; i < events_.size(); i++) {
        Node& node = graph_.nodes[i];
        node.time = (node.is_kernel() ? times.kernels : times.calls)[events_[i]];
    }
    graph_.rank = mesh_.rank();
    graph_.role = mesh_.layout().role_of(mesh_.rank());
    graph_.measured = measured;
    return std::move(graph_);
}

std::unique_ptr<Clock> clock_of(Device& device) {
    if constexpr (built_with_cuda) {
        if (device.gpu() != nullptr) return gpu_clock(*device.gpu());
    }
    return std::make_unique<HostClock>();
}

Timer::Timer(Device& device) : clock_(clock_of(device)), first_call_(device.calls) {}

void Timer::before_kernel(const OpInfo& /*info*/) {
    if (!in_call_) kernels_.push_back({clock_->mark(nullptr)});
}

void Timer::after_kernel() {
    if (!in_call_) kernels_.back().end = clock_->mark(nullptr);
}

void Timer::before_call(const Call& /*call*/) {
    in_call_ = true;
    calls_.push_back({clock_->mark(nullptr)});
}

void Timer::after_call(const Transfer* transfer) {
    in_call_ = false;
    Marks& marks = calls_.back();
    marks.stream = transfer != nullptr ? transfer->stream() : nullptr;
    marks.end = clock_->mark(marks.stream);
}

void Timer::after_wait(int64_t number) {
    Marks& marks = calls_.at(number - first_call_);
    if (marks.stream == nullptr) marks.end = clock_->mark(nullptr);
}

Times Timer::finish() {
    const std::vector<double> seconds = clock_->read();
    Times times;
    for (const Marks& marks : kernels_) times.kernels.push_back({seconds[marks.start], seconds[marks.end]});
    std::unordered_map<CUstream_st*, double> free_at;  // a stream takes its calls in turn
    for (const Marks& marks : calls_) {
        Span& span = times.calls.emplace_back(Span{seconds[marks.start], seconds[marks.end]});
        if (marks.stream != nullptr) span.start = std::max(span.start, std::exchange(free_at[marks.stream], span.end));
        span.start = std::min(span.start, span.end);
    }
    return times;
}

}  // namespace titanite
