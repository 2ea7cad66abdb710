// How long a kernel takes: the longer of its arithmetic and its bytes, plus its launches.
//
// A GPU cuts a matmul's result into tiles, and each multiprocessor takes one at a time. So a matmul pays for the empty
// parts of its edge tiles, for the multiprocessors that idle in its last wave, and in every tile for filling the
// pipeline and writing the sums. That is what makes small, thin and shallow ones slow.
#include <cmath>

#include "kernels/expert_gate_up.h"
#include "kernels/fp8.h"
#include "kernels/lora_matmul.h"
#include "parallel/trace/hardware.h"

namespace titanite {
namespace {

constexpr double cpu_experts_share = 0.8;
constexpr double overhead_depth = 256;  // a tile's start and end take as long as this much depth in bf16

struct TileShape {
    double rows;
    double columns;
    double speed;  // beside the largest, which loads the least for its arithmetic
};

constexpr TileShape library_tiles[]{{128, 256, 1}, {256, 128, 1}, {128, 128, 0.9}, {64, 64, 0.5}};

double tiles_over(int64_t size, double side) { return std::ceil(static_cast<double>(size) / side); }

double seconds_in_waves(const Hardware& gpu, TileShape tile, double tiles, double depth) {
    const double rate_of_one = gpu.flops * gpu.efficiency().matmuls * tile.speed / gpu.multiprocessors;
    return std::ceil(tiles / gpu.multiprocessors) * 2 * tile.rows * tile.columns * (depth + overhead_depth) /
           rate_of_one;
}

// cuBLASLt is taken to choose its best tile, and to split the depth among multiprocessors that would have none.
double dense_seconds(const Hardware& gpu, const Tensor& out, double depth) {
    double best = INFINITY;
    for (const TileShape& tile : library_tiles) {
        const double tiles = tiles_over(out.rows(), tile.rows) * tiles_over(out.columns(), tile.columns);
        const double splits = std::max(1.0, std::floor(gpu.multiprocessors / tiles));
        best = std::min(best, seconds_in_waves(gpu, tile, tiles * splits, depth / splits));
    }
    return best;
}

bool has_sm90_kernel(const Hardware& gpu, const Tensor& a) {
    return gpu.architecture == 90 && a.dtype() == DType::bf16;
}

// On Blackwell, sm_80's instructions reach only a part of the tensor cores' rate.
TileShape tile_of_experts(const Hardware& gpu, const Tensor& a) {
    if (has_sm90_kernel(gpu, a)) return {128, 256, 1};
    return {128, 128, gpu.architecture == 100 && a.dtype() == DType::bf16 ? 0.35 : 0.75};
}

// The experts have like numbers of rows, and on average each one's last tile is half empty.
double experts_seconds(const Hardware& gpu, const Tensor& a, int64_t rows, int64_t experts, int64_t outputs) {
    const TileShape tile = tile_of_experts(gpu, a);
    const auto busy = static_cast<double>(std::min(experts, rows));
    const double down = std::max(busy, static_cast<double>(rows) / tile.rows + busy / 2);
    return seconds_in_waves(gpu, tile, down * tiles_over(outputs, tile.columns), static_cast<double>(a.columns()));
}

double grouped_seconds(const Hardware& gpu, const GroupedMatmul& op) {
    const int64_t rows = op.a.rows() - op.spare_rows;
    if (op.is_low_rank()) return 0;  // its bytes are the limit
    if (op.form != MatmulForm::at_b) return experts_seconds(gpu, op.a, rows, op.experts(), op.out.columns());
    const TileShape tile = tile_of_experts(gpu, op.a);
    const auto experts = static_cast<double>(op.experts());
    const double each = tiles_over(op.a.columns(), tile.rows) * tiles_over(op.out.columns(), tile.columns);
    return seconds_in_waves(gpu, tile, experts * each, static_cast<double>(rows) / experts);
}

template <class Op>
const Op& operation_of(const OpInfo& info) {
    return *static_cast<const Op*>(info.op);
}

double arithmetic_seconds(const Hardware& hardware, const OpInfo& info) {
    const std::string_view name = info.name;
    const auto at_share = [&](double share) { return static_cast<double>(info.flops) / (hardware.flops * share); };
    if (!name.ends_with("matmul") && name != "expert_gate_up") return at_share(hardware.efficiency().attention);
    if (hardware.backend == Backend::cpu)
        return at_share(name == "grouped_matmul" ? cpu_experts_share : cpu_efficiency.matmuls);
    if (name == "grouped_matmul") return grouped_seconds(hardware, operation_of<GroupedMatmul>(info));
    if (name == "expert_gate_up") {
        const auto& op = operation_of<ExpertGateUp>(info);
        return experts_seconds(hardware, op.x, op.rows() - op.slots.spare_rows, op.experts(), 2 * op.inner());
    }
    if (name == "fp8_matmul") {  // whose depth goes twice as fast
        const auto& op = operation_of<Fp8Matmul>(info);
        return dense_seconds(hardware, op.out, static_cast<double>(op.a.columns) / 2);
    }
    const Matmul& op = name == "lora_matmul" ? operation_of<LoraMatmul>(info).frozen : operation_of<Matmul>(info);
    return dense_seconds(hardware, op.out, static_cast<double>(op.depth()));
}

// On a GPU, LoRA's terms are passes of their own. So are the experts' gather and SwiGLU, unless they are fused.
int64_t bytes_in_other_passes(const Hardware& hardware, const OpInfo& info) {
    if (std::string_view(info.name) == "lora_matmul" && hardware.backend == Backend::cuda) {
        const auto& op = operation_of<LoraMatmul>(info);
        int64_t written = 0;
        for (const LoraTerms::Term& term : op.terms.list)
            written += op.terms.matmul(term, op.frozen.out, op.frozen.form).out.bytes();
        return op.terms_fill_out() ? written : 2 * written;
    }
    if (std::string_view(info.name) != "expert_gate_up") return 0;
    const auto& op = operation_of<ExpertGateUp>(info);
    if (hardware.architecture == 90 && op.can_fuse()) return 0;
    const int64_t columns = op.x.columns() + (op.hidden ? 3 * op.inner() : 0);
    return op.x.bytes() + (op.rows() - op.slots.spare_rows) * columns * size_of(op.x.dtype());
}

}  // namespace

double Hardware::kernel_seconds(const OpInfo& info, int64_t bytes) const {
    if (bytes == 0) return 0;
    const Efficiency& reached = efficiency();
    const auto moving = [&](int64_t count) { return static_cast<double>(count) / (memory_bandwidth * reached.memory); };
    const double launching = launches(info) * reached.launch_seconds;
    if (!info.is_matmul) return launching + moving(bytes);
    return launching + std::max(moving(bytes), arithmetic_seconds(*this, info)) +
           moving(bytes_in_other_passes(*this, info));
}

}  // namespace titanite
