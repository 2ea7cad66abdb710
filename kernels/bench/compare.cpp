#include "kernels/bench/compare.h"

#include <omp.h>

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/text.h"

namespace titanite::bench {
namespace {

constexpr double fp32_rounding = 0x1p-24;  // the most that one changes a number by, as a share of it
constexpr double bf16_rounding = 0x1p-8;
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr int64_t reference_memory = int64_t{16} << 30;  // address space only

Verdict failure(std::string problem) { return {infinity, std::move(problem)}; }

// The reference's result for one tensor.
struct Expected {
    Expected() = default;
    Expected(const Operand& operand, const Bytes& bytes)
        : values(operand.compared.size()), row_rms(operand.compared.rows()), dtype(operand.compared.dtype()) {
        const int64_t width = operand.compared.columns();
        double all_squares = 0;
        for (int64_t row = 0; row < std::ssize(row_rms); row++) {
            read_row(values.data() + row * width, operand, bytes, row);
            double squares = 0;
            for (int64_t i = row * width; i < (row + 1) * width; i++) squares += 1.0 * values[i] * values[i];
            row_rms[row] = std::sqrt(squares / width);
            all_squares += squares;
        }
        rms = std::sqrt(all_squares / std::max<size_t>(values.size(), 1));
    }

    std::vector<float> values;
    std::vector<float> row_rms;
    double rms = 0;
    DType dtype = DType::fp32;
};

Verdict compare_values(const Operand& operand, const Bytes& bytes, const Expected& expected, Tolerance tolerance) {
    const Tensor& tensor = operand.compared;
    const bool rounded = tensor.dtype() == DType::bf16;
    if (tensor.dtype() == DType::int32) tolerance.exact = true;
    if (tensor.dtype() == DType::uint8) tolerance = {.exact = true, .fp32_slack = 1.0 * tolerance.fp8_steps};
    const double own = tolerance.exact ? 0 : bf16_rounding * (rounded + (expected.dtype == DType::bf16));
    const double fp32_part = tolerance.exact ? 0 : fp32_rounding * tolerance.fp32_roundings;
    const double bf16_part = rounded || tolerance.fp32_from_bf16 ? bf16_rounding * tolerance.bf16_roundings : 0;

    Verdict verdict;
    std::vector<float> got(tensor.columns());
    for (int64_t row = 0; row < tensor.rows(); row++) {
        read_row(got.data(), operand, bytes, row);
        const double typical = std::max<double>(expected.rms, expected.row_rms[row]);
        const double floor = fp32_part * std::max(typical, tolerance.least_typical) + bf16_part * typical +
                             (rounded ? 0 : tolerance.fp32_slack);
        for (int64_t i = 0; i < tensor.columns(); i++) {
            const double wanted = expected.values[row * tensor.columns() + i];
            const double error = std::abs(got[i] - wanted) - own * std::abs(wanted);
            const double allowed = floor + (fp32_part + bf16_part) * std::abs(wanted);
            if (error <= verdict.worst * allowed) continue;
            verdict.worst = std::isnan(error / allowed) ? infinity : error / allowed;
            if (verdict.worst <= 1) continue;
            if (verdict.problem.empty())
                verdict.problem = fmt::format("is {:.8g} at ({}, {}), not {:.8g}", got[i], row, i, wanted);
            if (verdict.worst == infinity) return verdict;
        }
    }
    return verdict;
}

// One run on the device. It keeps each tensor's bytes, and nothing in the arena.
struct Trial {
    Trial(Device& device, const Case& chosen, const Setup& setup, const Operands& reference,
          const std::vector<Expected>& expected) {
        Operands operands(device, setup, &reference);
        const Call call = chosen.make(operands);
        std::vector<Bytes> before(expected.size());
        for (size_t i = 0; i < expected.size(); i++) before[i] = operands.snapshot(i);
        call.run(device);

        for (size_t i = 0; i < expected.size(); i++) {
            const Operand& operand = operands.list()[i];
            const Tensor& tensor = operand.compared;
            const Bytes& bytes = after.emplace_back(operands.snapshot(i));
            const bool written = operand.is_among(call.info.writes) && tensor.size() > 0;
            Verdict found;
            if (written) found = compare_values(operand, bytes, expected[i], call.tolerance);
            for (int64_t row = 0; row < tensor.rows() && written; row++) {  // these bytes may differ, and no others
                const int64_t first = operand.byte_of_row(row);
                std::memcpy(&before[i][first], &bytes[first], tensor.columns() * size_of(tensor.dtype()));
            }
            if (before[i] != bytes) found.add(failure(written ? "was overrun" : "is an input, but was changed"));
            if (!found.problem.empty()) {
                found.problem =
                    fmt::format("tensor {} ({} x {}) {}", i, tensor.rows(), tensor.columns(), found.problem);
            }
            verdict.add(found);
        }
    }

    Verdict verdict;
    std::vector<Bytes> after;
};

std::vector<Layout> layouts_of(const Case& chosen, const Operands& reference) {
    std::vector<Layout> layouts;
    for (const Layout::Kind kind : chosen.treatment.layouts) {
        const size_t count = kind == Layout::odd_start || kind == Layout::odd_stride ? reference.list().size() : 1;
        for (size_t odd_tensor = 0; odd_tensor < count; odd_tensor++) layouts.push_back({kind, odd_tensor});
    }
    return layouts;
}

// cuDNN adds to dq in whatever order its blocks finish, unless it is told not to.
bool repeats_exactly(const Device& device, const Case& chosen) {
    const Gpu* gpu = device.gpu();
    return gpu == nullptr || chosen.kernel != "attention_backward" || gpu->settings.deterministic ||
           gpu->settings.attention == AttentionKernels::native;
}

}  // namespace

void Verdict::add(const Verdict& other) {
    worst = std::max(worst, other.worst);
    if (problem.empty()) problem = other.problem;
}

Switched::Switched(Device& device, const Case& chosen) : gpu_(device.gpu()) {
    if (gpu_ == nullptr) return;
    before_ = gpu_->settings;
    gpu_->settings.attention = chosen.treatment.attention.value_or(before_.attention);
}

Switched::~Switched() {
    if (gpu_ != nullptr) gpu_->settings = before_;
}

std::string lack_of_memory(const Device& device, const Case& chosen, DType dtype) {
    const std::unique_ptr<Device> null = Device::null(device.backend());
    for (const Layout::Kind kind : chosen.treatment.layouts) {
        Operands operands(*null, {dtype, {kind}, chosen.treatment.rows_before});
        chosen.make(operands).run(*null);
    }
    if (device.arena().has_room(null->arena().peak())) return "";
    return fmt::format("it needs {}, and there is {}", format_bytes(null->arena().peak()),
                       format_bytes(device.arena().capacity()));
}

Comparer::Comparer(Device& device) : device_(device), cpu_(Device::cpu(reference_memory, omp_get_max_threads())) {}

Verdict Comparer::compare(const Case& chosen, DType dtype, bool twice) {
    if (std::string reason = lack_of_memory(device_, chosen, dtype); !reason.empty()) return {.skipped = reason};

    // Where the CPU is compared with itself, one thread at least rules out a race in the reference.
    const int threads = omp_get_max_threads();
    if (device_.backend() == Backend::cpu) omp_set_num_threads(1);
    Operands reference(*cpu_, {.dtype = dtype, .widened = true});
    const Call call = chosen.make(reference);
    EXPECT(call.info.name == chosen.kernel);
    call.run(*cpu_);
    omp_set_num_threads(threads);
    std::vector<Expected> expected(reference.list().size());
    for (size_t i = 0; i < expected.size(); i++) {
        if (reference.list()[i].is_among(call.info.writes)) expected[i] = {reference.list()[i], reference.snapshot(i)};
    }

    const Switched switched(device_, chosen);
    Verdict verdict;
    for (const Layout& layout : layouts_of(chosen, reference)) {
        const Setup setup{dtype, layout, chosen.treatment.rows_before};
        Verdict found;
        try {
            const Trial trial(device_, chosen, setup, reference, expected);
            found = trial.verdict;
            if (std::exchange(twice, false) && repeats_exactly(device_, chosen) &&
                Trial(device_, chosen, setup, reference, expected).after != trial.after) {
                found.add(failure("a second run gave other bits"));
            }
        } catch (const InputError& error) {
            // Unless the user asked for cuDNN, its refusal is no fault: training would take our own kernels.
            if (switched.was_automatic()) return {.skipped = error.what()};
            found = failure(error.what());
        } catch (const RunError& error) {
            found = failure(error.what());
        }
        if (!found.problem.empty()) {
            found.problem =
                fmt::format("{} ({}; {}, {}{})", found.problem, chosen.sizes, dtype == DType::bf16 ? "bf16" : "fp32",
                            layout.text(), setup.rows_before > 0 ? ", beyond 2^31" : "");
        }
        verdict.add(found);
    }
    return verdict;
}

}  // namespace titanite::bench
