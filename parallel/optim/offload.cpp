#include "parallel/optim/offload.h"

namespace titanite {

Offloadable::Offloadable(Device& device, bool on_host, DType dtype, int64_t rows, int64_t columns)
    : device_(on_host ? &device : nullptr),
      home_(on_host ? device.host().zeros(dtype, rows, columns) : device.zeros(dtype, rows, columns)) {}

void Offloadable::start_load() {
    if (is_offloaded() && !visitor_) arriving_ = device_->host().start_copy(to_overwrite(), home_);
}

Tensor Offloadable::load() {
    start_load();
    return to_overwrite();
}

// The two directions know nothing of each other, so one visit's store must end before the next visit's load.
Tensor Offloadable::to_overwrite() {
    if (!is_offloaded()) return home_;
    leaving_.wait();
    arriving_.wait();
    if (!visitor_) visitor_ = device_->workspace(home_.dtype(), home_.rows(), home_.columns());
    return visitor_;
}

void Offloadable::drop() {
    arriving_.wait();
    visitor_ = {};
}

void Offloadable::start_store() {
    arriving_.wait();
    if (visitor_) leaving_ = device_->host().start_copy(home_, std::exchange(visitor_, {}));
}

void Conveyor::carry(const std::vector<Operand>& operands, const Work& work) {
    HostMemory& host = device_.host();
    const bool travels = std::ranges::any_of(operands, [&](const Operand& each) { return host.holds(each.tensor); });
    const int64_t length = operands[0].tensor.rows();
    for (int64_t first = 0, step = travels ? window_ : length; first < length; first += step) {
        Load& load = arriving_.emplace_back(Load{{first, std::min(step, length - first)}, work, device_.label});
        for (const auto& [tensor, is_read, is_written] : operands) {
            const Tensor home = tensor ? tensor.slice_rows(first, load.window.count) : tensor;
            const bool visits = host.holds(home);
            load.homes.push_back({home, is_read && visits, is_written && visits});
            load.on_device.push_back(visits ? device_.workspace(home.dtype(), home.rows()) : home);
            if (load.homes.back().is_read) load.copies.push_back(host.start_copy(load.on_device.back(), home));
        }
        advance(travels ? 2 : 0);  // with only one under way, the bus would idle at each short window
    }
}

void Conveyor::advance(size_t in_flight) {
    for (; arriving_.size() > in_flight; arriving_.pop_front()) {
        Load& load = leaving_.emplace_back(std::move(arriving_.front()));
        const Labelled labelled(device_, load.label);
        for (Copying& copy : load.copies) copy.wait();
        load.work(load.window, load.on_device);
        for (size_t i = 0; i < load.homes.size(); i++) {
            if (load.homes[i].is_written)
                load.copies.push_back(device_.host().start_copy(load.homes[i].tensor, load.on_device[i]));
        }
        load.on_device.clear();
    }
    for (; leaving_.size() > in_flight; leaving_.pop_front()) {
        for (Copying& copy : leaving_.front().copies) copy.wait();
    }
}

}  // namespace titanite
