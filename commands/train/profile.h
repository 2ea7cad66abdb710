// --profile: where a step's time goes, by kernel, and how near each comes to the device's limit.
#pragma once

#include <map>

#include "parallel/trace/graph.h"

namespace titanite {

class Profile final : public Watcher {
public:
    explicit Profile(Device& device) : device_(device) {}

    // Libraries warm up in the first step, so it counts only if there is no other.
    void before_step();
    void after_step();

    // Measures the limits, for some seconds. Ranks that share a host should do so together.
    std::string report(DType dtype) const;

private:
    struct Cost {
        int64_t calls = 0;
        int64_t matmul_flops = 0;
        int64_t bytes = 0;
        double seconds = 0;
    };

    void before_kernel(const OpInfo& info) override;
    void after_kernel() override { clock_->mark(nullptr); }

    Device& device_;
    std::unique_ptr<Clock> clock_;
    std::optional<Watching> watching_;
    std::vector<Cost*> issued_;  // in this step; each has two marks
    std::map<std::string, Cost> costs_;
    int64_t steps_seen_ = 0;
    double seconds_ = 0;
};

}  // namespace titanite
