#include "kernels/bench/timing.h"

#include <algorithm>

#include "core/stopwatch.h"
#include "kernels/bench/cases.h"
#include "kernels/traffic.h"

namespace titanite::bench {
namespace {

constexpr double batch_seconds = 0.01;       // beside which one wait for the device is nothing
constexpr int64_t most_runs = 200;           // in a batch
constexpr int64_t beyond_cache = 256 << 20;  // several times a GPU's L2

// The case must fit in the arena.
Timing time_case(Device& device, const Case& chosen, DType dtype) {
    const Switched switched(device, chosen);
    std::vector<Call> calls;
    const auto add_call = [&] {
        Operands operands(device, {dtype});
        calls.push_back(chosen.make(operands));
    };
    size_t next = 0;
    const auto time_runs = [&](int64_t count) {
        device.synchronize();
        const Stopwatch clock;
        for (int64_t i = 0; i < count; i++) calls[next++ % calls.size()].run(device);
        device.synchronize();
        return clock.seconds() / static_cast<double>(count);
    };

    const int64_t used_before = device.arena().used();
    add_call();
    const int64_t memory = device.arena().used() - used_before;
    Timing timing{0, bytes_moved(calls[0].info), calls[0].info.flops, calls[0].info.is_matmul};
    time_runs(1);  // libraries choose and compile their kernels
    timing.seconds = time_runs(1);
    if (timing.seconds > 10 * batch_seconds) return timing;

    // In a step, much else runs between two uses of a tensor. So runs take turns among copies of their tensors, which
    // push each other out of the cache.
    const int64_t runs = std::clamp<int64_t>(batch_seconds / timing.seconds, 1, most_runs);
    const int64_t copies = std::min(runs, divide_up(beyond_cache, std::max<int64_t>(timing.bytes, 1)));
    while (std::ssize(calls) < copies && device.arena().has_room(2 * memory + calls[0].info.gpu_scratch_bytes))
        add_call();

    std::array<double, 3> batches{};
    for (double& seconds : batches) seconds = time_runs(runs);
    std::sort(batches.begin(), batches.end());
    timing.seconds = batches[1];
    return timing;
}

// Doubles the size until a run is long, or the size is `most`. Returns the rate at each size.
std::vector<double> rates_up_to(Device& device, DType dtype, int64_t most,
                                const std::function<void(Cases&, int64_t size)>& add) {
    std::vector<double> rates;
    for (int64_t size = 64; size <= most; size *= 2) {
        Cases cases;
        add(cases, size);
        if (const std::string lack = lack_of_memory(device, cases.list[0], dtype); !lack.empty()) {
            if (rates.empty()) throw InputError("the smallest measurement does not fit: {}. Raise --max-memory", lack);
            break;
        }
        const Timing timing = time_case(device, cases.list[0], dtype);
        rates.push_back(timing.rate());
        if (timing.seconds > 4 * batch_seconds) break;
    }
    return rates;
}

// On a shared machine a thread can be held up for all of one short measurement, which would halve a limit.
double best_of_tries(const std::function<double()>& measure_rate) {
    double best = 0;
    const Stopwatch clock;
    for (int tries = 0; tries < 3 && clock.seconds() < 2; tries++) best = std::max(best, measure_rate());
    return best;
}

}  // namespace

Measurement measure(Device& device, const std::vector<Case>& checked, const Case& timed, DType dtype) {
    Verdict verdict{.skipped = lack_of_memory(device, timed, dtype)};
    if (!verdict.skipped.empty()) return {verdict};
    Comparer comparer(device);
    for (const Case& chosen : checked) {
        const Verdict found = comparer.compare(chosen, dtype, false);
        if (!found.problem.empty() || !found.skipped.empty()) return {found};
        verdict.add(found);
    }
    try {
        return {verdict, time_case(device, timed, dtype)};
    } catch (const InputError& error) {  // cuDNN may refuse the full size alone
        return {{.skipped = error.what()}};
    } catch (const RunError& error) {
        return {{.problem = error.what()}};
    }
}

// The largest copy counts, since a smaller one may stay in the cache.
double measure_bandwidth(Device& device) {
    const auto copy = [](Cases& cases, int64_t side) { cases.copy(side, side); };
    return best_of_tries([&] { return rates_up_to(device, DType::fp32, 16384, copy).back(); });
}

double measure_flops(Device& device, DType dtype) {
    const auto matmul = [](Cases& cases, int64_t side) { cases.linear(side, side, side); };
    return best_of_tries([&] { return std::ranges::max(rates_up_to(device, dtype, 8192, matmul)); });
}

}  // namespace titanite::bench
