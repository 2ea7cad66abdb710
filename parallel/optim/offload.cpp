#include "parallel/optim/offload.h"

namespace titanite {

Offloadable::Offloadable(Device& device, bool on_host, DType dtype, int64_t rows, int64_t columns)
    : device_(on_host ? &device : nullptr),
      stored_(on_host ? device.host().zeros(dtype, rows, columns) : device.zeros(dtype, rows, columns)) {}

void Offloadable::start_load() {
    if (is_offloaded() && !swapped_in_) arriving_ = device_->host().start_copy(to_overwrite(), stored_);
}

Tensor Offloadable::load() {
    start_load();
    return to_overwrite();
}

// The two directions know nothing of each other, so a store must end before the next load.
Tensor Offloadable::to_overwrite() {
    if (!is_offloaded()) return stored_;
    leaving_.wait();
    arriving_.wait();
    if (!swapped_in_) swapped_in_ = device_->workspace(stored_.dtype(), stored_.rows(), stored_.columns());
    return swapped_in_;
}

void Offloadable::drop() {
    arriving_.wait();
    swapped_in_ = {};
}

void Offloadable::start_store() {
    arriving_.wait();
    if (swapped_in_) leaving_ = device_->host().start_copy(stored_, std::exchange(swapped_in_, {}));
}

void Swapper::run(const std::vector<Operand>& operands, const Work& work) {
    HostMemory& host = device_.host();
    const bool travels = std::ranges::any_of(operands, [&](const Operand& each) { return host.holds(each.tensor); });
    const int64_t length = operands[0].tensor.rows();
    for (int64_t first = 0, step = travels ? window_ : length; first < length; first += step) {
        Load& load = arriving_.emplace_back(Load{{first, std::min(step, length - first)}, work, device_.label});
        for (const auto& [tensor, is_read, is_written] : operands) {
            const Tensor stored = tensor ? tensor.slice_rows(first, load.window.count) : tensor;
            const bool swaps = host.holds(stored);
            load.stored.push_back({stored, is_read && swaps, is_written && swaps});
            load.on_device.push_back(swaps ? device_.workspace(stored.dtype(), stored.rows()) : stored);
            if (load.stored.back().is_read) load.copies.push_back(host.start_copy(load.on_device.back(), stored));
        }
        advance(travels ? 2 : 0);  // with only one under way, the bus would idle at each short window
    }
}

void Swapper::advance(size_t in_flight) {
    for (; arriving_.size() > in_flight; arriving_.pop_front()) {
        Load& load = leaving_.emplace_back(std::move(arriving_.front()));
        const Labelled labelled(device_, load.label);
        for (Copying& copy : load.copies) copy.wait();
        load.work(load.window, load.on_device);
        for (size_t i = 0; i < load.stored.size(); i++) {
            if (load.stored[i].is_written)
                load.copies.push_back(device_.host().start_copy(load.stored[i].tensor, load.on_device[i]));
        }
        load.on_device.clear();
    }
    for (; leaving_.size() > in_flight; leaving_.pop_front()) {
        for (Copying& copy : leaving_.front().copies) copy.wait();
    }
}

}  // namespace titanite
