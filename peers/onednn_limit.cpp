// Prints oneDNN's GFLOP/s on a large square matmul, which `make bench` takes as the processor's limit.
//
//     OMP_NUM_THREADS=2 onednn_limit fp32|bf16
//
// It tries two sizes, and in fp32 both of oneDNN's interfaces. The best one's median counts.
#include <fmt/format.h>

#include <algorithm>
#include <dnnl.hpp>
#include <vector>

#include "core/dtype.h"
#include "core/random.h"
#include "core/stopwatch.h"

namespace titanite {
namespace {

template <class Matmul>
double median_rate(int64_t side, const Matmul& matmul) {
    matmul();
    std::vector<double> seconds;
    for (const Stopwatch all; all.seconds() < 0.5 || seconds.size() < 3;) {
        const Stopwatch one;
        matmul();
        seconds.push_back(one.seconds());
    }
    std::sort(seconds.begin(), seconds.end());
    return 2e-9 * static_cast<double>(side * side * side) / seconds[seconds.size() / 2];
}

template <class T>
double best_rate(int64_t side) {
    constexpr bool fp32 = std::is_same_v<T, float>;
    using Memory = dnnl::memory;
    const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
    const Memory::desc in({side, side}, fp32 ? Memory::data_type::f32 : Memory::data_type::bf16,
                          Memory::format_tag::ab);
    const Memory a(in, engine), b(in, engine), c(in, engine);
    const auto numbers = [](const Memory& matrix) { return static_cast<T*>(matrix.get_data_handle()); };
    const Random random(0, "limit");  // zeros would draw less power, and so allow a faster clock
    for (int64_t i = 0; i < side * side; i++)
        numbers(a)[i] = numbers(b)[i] = i < 8191 ? narrow<T>(random.normal(i)) : numbers(a)[i - 8191];

#if DNNL_VERSION_MAJOR >= 3
    const dnnl::matmul matmul({engine, in, in, in});
#else
    const dnnl::matmul matmul({dnnl::matmul::desc(in, in, in), engine});
#endif
    dnnl::stream stream(engine);
    double rate = median_rate(side, [&] {
        matmul.execute(stream, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}});
        stream.wait();
    });
    if constexpr (fp32) {
        const auto sgemm = [&] {
            dnnl::sgemm('N', 'T', side, side, side, 1, numbers(a), side, numbers(b), side, 0, numbers(c), side);
        };
        rate = std::max(rate, median_rate(side, sgemm));
    }
    return rate;
}

}  // namespace
}  // namespace titanite

int main(int argc, char** argv) try {
    using namespace titanite;
    const std::string_view dtype = argc == 2 ? argv[1] : "";
    if (dtype != "fp32" && dtype != "bf16") throw std::invalid_argument("give fp32 or bf16");
    const auto rate = dtype == "fp32" ? best_rate<float> : best_rate<Bf16>;
    fmt::print("{:.1f}\n", std::max(rate(2048), rate(3072)));
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "onednn_limit: %s\n", error.what());
    return 1;
}
