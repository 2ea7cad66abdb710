// A thread takes whole tokens. There are only two numbers for each head, so these use the library's exact functions.
#include "kernels/cpu/math.h"
#include "kernels/cpu/threads.h"
#include "kernels/delta_rule.h"

namespace titanite {
namespace {

float softplus(float x) { return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

void DeltaGatesForward::cpu() const {
    const int64_t heads = a.columns();
    with_float_type(a.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(a.rows(), 64 * heads, [&](int64_t t) {
            float* row = gates.row<float>(t);
            for (int64_t h = 0; h < heads; h++) {
                const float rate = std::exp(widen(a_log.data<T>()[h]));
                row[h] = -rate * softplus(widen(a.row<T>(t)[h]) + widen(dt_bias.data<T>()[h]));
                row[heads + h] = -softplus(-widen(b.row<T>(t)[h]));
            }
        });
    });
}

void DeltaGatesBackward::cpu() const {
    const int64_t heads = da.columns();
    with_float_type(da.dtype(), [&]<class T>(T) {
        // The sums are da_log, then ddt_bias.
        const float* totals = cpu::parallel_row_sums(da.rows(), 64 * heads, 2 * heads, [&](int64_t t, float* sums) {
            const float* d = dgates.row<float>(t);
            for (int64_t h = 0; h < heads; h++) {
                const float rate = std::exp(widen(forward.a_log.data<T>()[h]));
                const float biased = widen(forward.a.row<T>(t)[h]) + widen(forward.dt_bias.data<T>()[h]);
                const float dbiased = -d[h] * rate * cpu::sigmoid(biased);
                da.row<T>(t)[h] = narrow<T>(dbiased);
                db.row<T>(t)[h] = narrow<T>(d[heads + h] * cpu::sigmoid(-widen(forward.b.row<T>(t)[h])));
                sums[h] += d[h] * forward.gates.row<float>(t)[h];
                sums[heads + h] += dbiased;
            }
        });
        cpu::add_scaled(da_log.data<float>(), totals, 1, heads);
        cpu::add_scaled(ddt_bias.data<float>(), totals + heads, 1, heads);
    });
}

}  // namespace titanite
