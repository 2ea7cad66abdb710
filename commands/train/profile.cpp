#include "commands/train/profile.h"

#include <fmt/format.h>

#include "core/text.h"
#include "kernels/bench/timing.h"

namespace titanite {

void Profile::before_step() {
    if (steps_seen_++ == 1) {
        costs_.clear();
        seconds_ = 0;
    }
    clock_ = clock_of(device_);
    watching_.emplace(device_, *this);
}

void Profile::before_kernel(const OpInfo& info) {
    Cost& cost = costs_[info.name];
    cost.calls++;
    cost.matmul_flops += info.is_matmul ? info.flops : 0;
    cost.bytes += bytes_moved(info);
    issued_.push_back(&cost);
    clock_->mark(nullptr);
}

void Profile::after_step() {
    watching_.reset();
    clock_->mark(nullptr);
    const std::vector<double> marks = clock_->read();
    for (size_t i = 0; i < issued_.size(); i++) issued_[i]->seconds += marks[2 * i + 1] - marks[2 * i];
    seconds_ += marks.back();
    issued_.clear();
}

// A matmul is set against a large square one, and any other kernel against a large copy.
std::string Profile::report(DType dtype) const {
    if (steps_seen_ == 0) return "";
    const double most_flops = bench::measure_flops(device_, dtype);
    const double most_bytes = bench::measure_bandwidth(device_);
    const int64_t steps = std::max<int64_t>(1, steps_seen_ - 1);
    std::string text = fmt::format("profile of rank 0: the mean of {}; the limits are {:.1f} GFLOP/s and {:.1f} GB/s\n",
                                   count_of(steps, "step"), most_flops / 1e9, most_bytes / 1e9);
    text +=
        fmt::format("{:24} {:>7} {:>10} {:>7} {:>17} {:>9}\n", "kernel", "calls", "ms", "of step", "rate", "of limit");
    const auto add_row = [&](const std::string& name, const Cost& cost) {
        text += fmt::format("{:24} {:>7} {:>10.2f} {:>6.1f}%", name, cost.calls / steps,
                            1e3 * cost.seconds / static_cast<double>(steps), 100 * cost.seconds / seconds_);
        const bool computes = cost.matmul_flops > 0;
        const double rate = static_cast<double>(computes ? cost.matmul_flops : cost.bytes) / cost.seconds;
        if (rate > 0 && cost.seconds > 0) {
            text += fmt::format(" {:>9.1f} {:7} {:>8.0f}%", rate / 1e9, computes ? "GFLOP/s" : "GB/s",
                                100 * rate / (computes ? most_flops : most_bytes));
        }
        text += '\n';
    };

    std::vector<std::pair<std::string, Cost>> rows(costs_.begin(), costs_.end());
    std::sort(rows.begin(), rows.end(),
              [](const auto& a, const auto& b) { return a.second.seconds > b.second.seconds; });
    Cost whole{.seconds = seconds_};
    Cost between{.seconds = seconds_};
    for (const auto& [name, cost] : rows) {
        add_row(name, cost);
        whole.calls += cost.calls;
        whole.matmul_flops += cost.matmul_flops;
        between.seconds -= cost.seconds;
    }
    add_row("between kernels", between);
    add_row("whole step", whole);
    return text;
}

}  // namespace titanite
