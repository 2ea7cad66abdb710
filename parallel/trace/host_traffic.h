// A dry run's copies between a GPU and its host: their bytes, and for how long the kernels would wait for them.
#pragma once

#include <map>

#include "kernels/host_memory.h"
#include "parallel/trace/hardware.h"

namespace titanite {

// Each direction takes its copies in turn, beside the other direction and the kernels.
class HostTraffic {
public:
    struct Direction {
        int64_t bytes = 0;
        double seconds = 0;
        double free_at = 0;
    };

    // For an operation that the kernels' stream reaches at `now`. Returns for how long it stands there.
    double add(const HostCopy& copy, double now, const Hardware& hardware) {
        if (copy.is_wait) {
            const double waited = std::max(0.0, ends_.extract(copy.number).mapped() - now);
            stall += waited;
            return waited;
        }
        const Efficiency& reached = hardware.efficiency();
        const int64_t bytes = copy.on_host.bytes();
        const double seconds =
            reached.launch_seconds + static_cast<double>(bytes) / (hardware.host_bandwidth * reached.wires);
        Direction& way = copy.to_host ? to_host : to_device;
        way = {way.bytes + bytes, way.seconds + seconds, std::max(way.free_at, now) + seconds};
        ends_[copy.number] = way.free_at;
        return 0;
    }

    Direction to_device;
    Direction to_host;
    double stall = 0;

private:
    std::map<int64_t, double> ends_;  // of the copies under way
};

}  // namespace titanite
