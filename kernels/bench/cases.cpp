#include "kernels/bench/cases.h"

#include <algorithm>
#include <numeric>

#include "kernels/adamw.h"
#include "kernels/attention.h"
#include "kernels/balance.h"
#include "kernels/cross_entropy.h"
#include "kernels/elementwise.h"
#include "kernels/matmul.h"
#include "kernels/norm.h"
#include "kernels/patches.h"
#include "kernels/rope.h"
#include "kernels/router.h"
#include "kernels/rows.h"

namespace titanite::bench {
namespace {

using Values = std::vector<float>;

// With a row for each token. The default form is an activation, whose rows may lie apart.
constexpr Form flat{.contiguous = true};
constexpr Form flat_fp32{DType::fp32, true};
constexpr Form indices{DType::int32, true};
// Parameters, their gradients, and lists.
constexpr Form matrix{.per_token = false};
constexpr Form matrix_fp32{DType::fp32, false, false};
constexpr Form vector{{}, true, false};
constexpr Form vector_fp32{DType::fp32, true, false};
constexpr Form vector_int32{DType::int32, true, false};

constexpr Tolerance exact{.exact = true};
constexpr float eps = 1e-2F;  // large enough that leaving it out shows

// Two orders of adding up terms of size 1 differ by a random walk.
Tolerance sum_of(int64_t terms) { return {64 + 4 * std::sqrt(terms), 0, std::max(1.0, std::sqrt(terms))}; }

const char* when(bool holds, const char* words) { return holds ? words : ""; }
std::string shape(int64_t rows, int64_t columns) { return fmt::format("{} x {}", rows, columns); }

Tensor norm_weight(Operands& in, int64_t width) { return in.input(width, 1, vector, 0.25, 1); }

// The numbers below `count`, in random order.
Values shuffled(const Random& random, int64_t count) {
    Values values(count);
    std::iota(values.begin(), values.end(), 0.0F);
    for (int64_t i = count - 1; i > 0; i--) std::swap(values[i], values[random.bits(i) % (i + 1)]);
    return values;
}

template <class Value>
Values tabulate(int64_t count, const Value& value) {
    Values values(count);
    for (int64_t i = 0; i < count; i++) values[i] = static_cast<float>(value(i));
    return values;
}

Tensor offsets_of(Operands& in, const std::vector<int64_t>& counts) {
    Values offsets(counts.size() + 1);
    std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
    return in.given(std::ssize(offsets), 1, vector_int32, offsets);
}

int64_t total(const std::vector<int64_t>& counts) { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }

}  // namespace

Call Call::touching(const Tensor& table, int64_t rows) && {
    const Operand operand{table};
    const int passes = operand.is_among(info.reads) + operand.is_among(info.writes);
    untouched_bytes = passes * table.slice_rows(0, std::max<int64_t>(table.rows() - rows, 0)).bytes();
    return std::move(*this);
}

int64_t Call::bytes() const {
    int64_t sum = -untouched_bytes;
    for (const TensorList& list : {info.reads, info.writes}) {
        for (const Tensor* tensor : list) sum += tensor != nullptr ? tensor->bytes() : 0;
    }
    return sum;
}

std::string Case::name() const {
    if (!treatment.attention) return kernel;
    return kernel + (treatment.attention == AttentionKernels::native ? " (native)" : " (cudnn)");
}

void Cases::declare(std::string kernel, std::string sizes, std::function<Call(Operands&)> make) {
    list.push_back({std::move(kernel), std::move(sizes), std::move(make), treatment});
}

// --- elementwise.h and adamw.h

void Cases::zero(int64_t count) {
    declare("zero", std::to_string(count), [=](Operands& in) { return Call(Zero{in.output(count, 1, flat)}, exact); });
}

void Cases::copy(int64_t rows, int64_t width, bool from_fp32, bool to_fp32) {
    const std::string sizes = shape(rows, width) + when(from_fp32, ", from fp32") + when(to_fp32, ", to fp32");
    declare("copy", sizes, [=](Operands& in) {
        // Naming the type makes the reference round as well, so the two must agree in every bit.
        const auto form = [&](bool fp32) { return Form{fp32 ? DType::fp32 : in.dtype(), width == 1}; };
        return Call(Copy{in.output(rows, width, form(to_fp32)), in.input(rows, width, form(from_fp32))}, exact);
    });
}

void Cases::add(int64_t rows, int64_t width, bool in_place) {
    declare("add", shape(rows, width) + when(in_place, ", in place"), [=](Operands& in) {
        const Tensor a = in.input(rows, width);
        return Call(Add{in_place ? a : in.output(rows, width), a, in.input(rows, width)});
    });
}

void Cases::sum_parts(int64_t parts, int64_t rows, int64_t width) {
    declare("sum_parts", fmt::format("{} of {}", parts, shape(rows, width)), [=](Operands& in) {
        return Call(SumParts{in.output(rows, width, flat), in.input(parts * rows, width, flat)});
    });
}

void Cases::add_row_sum(int64_t rows, int64_t width) {
    declare("add_row_sum", shape(rows, width), [=](Operands& in) {
        return Call(AddRowSum{in.input(width, 1, vector_fp32), in.input(rows, width)}, sum_of(rows));
    });
}

void Cases::optimizer(int64_t count) {
    declare("sum_squares", std::to_string(count), [=](Operands& in) {
        return Call(SumSquares{in.output(1, 1, vector_fp32), in.input(count, 1, flat_fp32)});
    });
    declare("adamw", std::to_string(count), [=](Operands& in) {
        // Each coefficient moves the result by far more than the tolerance, as those of a real step would not.
        const AdamCoefficients coefficients{0.5F, 0.1F, 0.05F, eps, 0.1F, 1.5F, 0.99F};
        const auto state = [&](double deviation, double mean) {
            return in.input(count, 1, flat_fp32, deviation, mean);
        };
        return Call(AdamW{state(1, 0), state(1, 0), state(0.25, 1), state(1, 0),
                          in.dtype() == DType::bf16 ? in.output(count, 1, {DType::bf16, true}) : Tensor(),
                          coefficients});
    });
}

// --- activation.h, norm.h, rope.h and cross_entropy.h

void Cases::swiglu(int64_t rows, int64_t width, double deviation) {
    declare("swiglu", shape(rows, width), [=](Operands& in) {
        return Call(SwigluForward{in.output(rows, width), in.input(rows, 2 * width, {}, deviation)});
    });
    declare("swiglu_backward", shape(rows, width), [=](Operands& in) {
        return Call(SwigluBackward{in.output(rows, 2 * width), in.input(rows, width),
                                   in.input(rows, 2 * width, {}, deviation)});
    });
}

void Cases::gelu(int64_t rows, int64_t width, Gelu form, bool in_place, double deviation) {
    const std::string sizes = shape(rows, width) + (form == Gelu::erf ? ", erf" : ", tanh");
    declare("gelu", sizes, [=](Operands& in) {
        return Call(GeluForward{in.output(rows, width), in.input(rows, width, {}, deviation), form});
    });
    declare("gelu_backward", sizes + when(in_place, ", in place"), [=](Operands& in) {
        const Tensor dy = in.input(rows, width);
        return Call(
            GeluBackward{in_place ? dy : in.output(rows, width), dy, in.input(rows, width, {}, deviation), form});
    });
}

void Cases::norm(int64_t rows, int64_t width, bool bias, bool residual) {
    const std::string sizes = shape(rows, width) + when(bias, ", bias") + when(residual, ", residual");
    declare("norm", sizes, [=](Operands& in) {
        return Call(NormForward{in.output(rows, width), in.input(rows, width, {}, 2, 0.5),
                                residual ? in.input(rows, width) : Tensor(), norm_weight(in, width),
                                bias ? in.input(width, 1, vector) : Tensor(), eps},
                    {.bf16_roundings = residual ? 4.0 : 0});  // the sum is rounded before it is normalised
    });
    declare("norm_backward", sizes, [=](Operands& in) {
        return Call(NormBackward{in.output(rows, width), in.input(width, 1, vector_fp32),
                                 bias ? in.input(width, 1, vector_fp32) : Tensor(), in.input(rows, width),
                                 residual ? in.input(rows, width) : Tensor(), in.input(rows, width, {}, 2, 0.5),
                                 norm_weight(in, width), eps},
                    {sum_of(rows).fp32_roundings});
    });
}

void Cases::rope_table(int64_t rows, int64_t head_size, int64_t axes) {
    declare("rope_table", shape(rows, head_size) + fmt::format(", {} axes", axes), [=](Operands& in) {
        const int64_t pairs = head_size / 2;
        const Random random = in.random();
        // Angles of many turns, at which the GPU's quick sine is wrong.
        const auto position = [&](int64_t i) { return random.bits(i) % (i % 2 == 0 ? 262144 : 64); };
        const auto frequency = [&](int64_t j) { return std::pow(5e6, -1.0 * j / pairs); };
        return Call(RopeTable{in.output(rows, head_size, flat_fp32),
                              in.given(rows, axes, indices, tabulate(rows * axes, position)),
                              in.given(pairs, 1, vector_fp32, tabulate(pairs, frequency)),
                              in.given(pairs, 1, vector_int32, shuffled(random, axes))});
    });
}

void Cases::rope(int64_t rows, Heads heads, bool with_norm) {
    const int64_t d = heads.size;
    const int64_t width = (heads.query + heads.key) * d;
    const std::string sizes =
        fmt::format("{} x ({} + {}) x {}{}", rows, heads.query, heads.key, d, when(with_norm, ", norm"));
    const auto weight = [=](Operands& in) { return with_norm ? norm_weight(in, d) : Tensor(); };
    declare("rope", sizes, [=](Operands& in) {
        return Call(RopeForward{in.output(rows, width), in.input(rows, width, {}, 2), in.input(rows, d, flat_fp32, 0.7),
                                weight(in), weight(in), heads.query, eps});
    });
    declare("rope_backward", sizes, [=](Operands& in) {
        const auto gradient = [&] { return with_norm ? in.input(d, 1, vector_fp32) : Tensor(); };
        return Call(RopeBackward{in.input(rows, width), gradient(), gradient(), in.input(rows, width, {}, 2),
                                 in.input(rows, d, flat_fp32, 0.7), weight(in), weight(in), heads.query, eps},
                    {sum_of(rows * heads.query).fp32_roundings});
    });
}

namespace {

// Seven rows, which repeat. In the first the target is the largest; in the next two it ties with the first word, and
// with the last.
struct Predictions {
    static constexpr int64_t rows = 7;

    Predictions(const Random& random, int64_t vocabulary, double mean)
        : words(vocabulary),
          logits(noise(random, rows * words, 2, mean)),
          tolerance{128 + 4 * std::abs(mean), 0, 1.0 / words} {
        targets = tabulate(rows, [&](int64_t row) {
            return row == 3 ? 0 : row == 4 ? words - 1 : random.bits(-1 - row) % words;
        });
        const auto raise = [&](int64_t row, int64_t word) { logits[row * words + word] = mean + 8; };
        for (int64_t row = 0; row < 3; row++) raise(row, targets[row]);
        raise(1, 0);
        raise(2, words - 1);
    }

    Values columns(int64_t first, int64_t count) const {
        return tabulate(rows * count, [&](int64_t i) { return logits[i / count * words + first + i % count]; });
    }

    int64_t words;
    Values logits;
    Values targets;
    Tolerance tolerance;
};

}  // namespace

void Cases::cross_entropy(int64_t rows, int64_t words, bool gradient, double mean) {
    const std::string sizes = shape(rows, words) + when(!gradient, ", no gradient") + when(mean != 0, ", far from 0");
    declare("cross_entropy", sizes, [=](Operands& in) {
        const Predictions whole(in.random(), words, mean);
        return Call(CrossEntropy{in.output(rows, 2, flat_fp32), in.given(rows, words, {}, whole.logits),
                                 in.given(rows, 1, indices, whole.targets), gradient ? 0.25F : 0},
                    whole.tolerance);
    });
}

void Cases::split_cross_entropy(int64_t rows, const std::vector<int64_t>& words, size_t part, bool gradient,
                                double mean) {
    const std::string sizes = fmt::format("{} of {}{}{}", shape(rows, words[part]), total(words),
                                          when(!gradient, ", no gradient"), when(mean != 0, ", far from 0"));
    const auto summarize = [=](Operands& in, const Predictions& whole, size_t index, const Tensor& summary) {
        const int64_t first = std::accumulate(words.begin(), words.begin() + index, int64_t{0});
        return SummarizeLogits{summary, in.given(rows, words[index], {}, whole.columns(first, words[index])),
                               in.given(rows, 1, indices, whole.targets), first};
    };
    declare("summarize_logits", sizes, [=](Operands& in) {
        const Predictions whole(in.random(), total(words), mean);
        // Beside the lowest float, any error would pass for a rounding.
        return Call(summarize(in, whole, part, in.output(rows, 4, flat_fp32)), words[part] == 0 ? exact : Tolerance{});
    });
    declare("split_cross_entropy", sizes, [=](Operands& in) {
        const Predictions whole(in.random(), total(words), mean);
        const Tensor summaries = in.output(std::ssize(words) * rows, 4, flat_fp32);
        std::vector<SummarizeLogits> parts;
        for (size_t i = 0; i < words.size(); i++)
            parts.push_back(in.prepare(summarize(in, whole, i, summaries.slice_rows(i * rows, rows))));
        const SummarizeLogits& mine = parts[part];
        return Call(SplitCrossEntropy{in.output(rows, 2, flat_fp32), mine.logits, summaries, mine.targets,
                                      mine.first_word, gradient ? 0.25F : 0},
                    whole.tolerance);
    });
}

// --- rows.h and patches.h

void Cases::embedding(int64_t rows, int64_t table_rows, int64_t width) {
    const std::string sizes = fmt::format("{} of {}", rows, shape(table_rows, width));
    // A few ids are frequent, as in text. Image tokens have none, and the last id is the padding.
    const auto ids = [=](Operands& in) {
        const Random random = in.random();
        return in.given(rows, 1, vector_int32, tabulate(rows, [&](int64_t i) -> int64_t {
                            if (i % 16 == 5) return -1;
                            const int64_t choices = i % 4 == 3 ? std::min<int64_t>(table_rows, 16) : table_rows;
                            return in.rows_before() + table_rows - 1 - static_cast<int64_t>(random.bits(i) % choices);
                        }));
    };
    declare("gather_rows", sizes, [=](Operands& in) {
        const Tensor table = in.input(table_rows, width);
        return Call(GatherRows{in.output(rows, width, matrix), table, ids(in)}, exact).touching(table, rows);
    });
    declare("embedding_backward", sizes, [=](Operands& in) {
        const Tensor dtable = in.input(table_rows, width, {DType::fp32});
        const auto padding = static_cast<int32_t>(table_rows > 1 ? dtable.rows() - 1 : -1);
        return Call(EmbeddingBackward{dtable, in.input(rows, width, matrix), ids(in), padding}, sum_of(rows / 4))
            .touching(dtable, rows);
    });
}

void Cases::add_to_rows(int64_t rows, int64_t table_rows, int64_t width) {
    declare("add_to_rows", fmt::format("{} of {}", rows, shape(table_rows, width)), [=](Operands& in) {
        Values places = shuffled(in.random(), table_rows);
        for (float& place : places) place += in.rows_before();
        const Tensor table = in.input(table_rows, width);
        return Call(AddToRows{table, in.input(rows, width, matrix), in.given(rows, 1, vector_int32, places)})
            .touching(table, rows);
    });
}

void Cases::normalize_pixels(int64_t rows, int64_t width) {
    declare("normalize_pixels", shape(rows, width), [=](Operands& in) {
        const Values bytes = tabulate(4099, [random = in.random()](int64_t i) { return random.bits(i) % 256; });
        return Call(NormalizePixels{in.output(rows, width),
                                    in.given(rows, width, {DType::uint8, true}, bytes),
                                    {0.007F, 0.008F, 0.009F},
                                    {-0.9F, -1.0F, -1.1F}});
    });
}

void Cases::positions(const std::vector<std::pair<int, int>>& grids, int64_t side, int64_t width) {
    Values places;
    for (const auto& [rows, columns] : grids) {
        for (int i = 0; i < rows * columns; i++) {
            for (const int number : {i / columns, i % columns, rows, columns}) places.push_back(number);
        }
    }
    const int64_t patches = std::ssize(places) / 4;
    const std::string sizes = shape(patches, width) + fmt::format(", table of {0} x {0}", side);
    declare("add_positions", sizes, [=](Operands& in) {
        const Tensor table = in.input(side * side, width, matrix);
        return Call(AddPositions{in.input(patches, width), table, in.given(patches, 4, indices, places), side})
            .touching(table, 4 * patches);
    });
    declare("positions_backward", sizes, [=](Operands& in) {
        const Tensor dtable = in.input(side * side, width, matrix_fp32);
        return Call(PositionsBackward{dtable, in.input(patches, width), in.given(patches, 4, indices, places), side},
                    sum_of(4 * patches / (side * side)))
            .touching(dtable, 4 * patches);
    });
}

// --- router.h and balance.h

void Cases::router(int64_t rows, int64_t experts, int64_t k, bool normalize, bool ties) {
    const std::string sizes =
        fmt::format("{}, {} of {}{}{}", rows, k, experts, when(normalize, ", normalized"), when(ties, ", ties"));
    const auto forward = [=](Operands& in) {
        // Two logits of a row are equal or well apart, so that no rounding can change the choice.
        Values logits;
        for (int64_t row = 0; row < std::min<int64_t>(rows, 251); row++) {
            for (const float rank : shuffled(Random(row, "logits"), experts))
                logits.push_back((ties ? std::floor(rank / 3) : rank) * (2 + row % 7) / experts + row % 3 * 2);
        }
        return RouterForward{in.output(rows, k, flat_fp32), in.output(rows, k, indices),
                             in.given(rows, experts, flat_fp32, logits), normalize};
    };
    declare("router", sizes, [=](Operands& in) { return Call(forward(in), {.least_typical = 0}); });
    declare("router_backward", sizes, [=](Operands& in) {
        return Call(RouterBackward{in.output(rows, experts), in.input(rows, k, flat_fp32), in.prepare(forward(in))});
    });
}

void Cases::sort_by_expert(int64_t rows, int64_t experts, int64_t k) {
    declare("sort_by_expert", fmt::format("{}, {} of {}", rows, k, experts), [=](Operands& in) {
        // Each token takes k neighbours from a shuffled list, of which the last quarter gets nothing.
        const Random random = in.random();
        const Values order = shuffled(random, experts);
        const int64_t used = std::max(k, experts - experts / 4);
        const auto choice = [&](int64_t i) { return order[(random.bits(i / k) % used + i % k) % used]; };
        return Call(
            SortByExpert{in.output(experts + 1, 1, vector_int32), in.output(rows, k, indices),
                         in.output(rows * k, 1, indices), in.given(rows, k, indices, tabulate(rows * k, choice))},
            exact);
    });
}

void Cases::combine(int64_t rows, int64_t k, int64_t width) {
    const std::string sizes = fmt::format("{} x {} x {}", rows, k, width);
    const auto slots = [=](Operands& in) { return in.given(rows, k, indices, shuffled(in.random(), rows * k)); };
    declare("combine", sizes, [=](Operands& in) {
        return Call(
            CombineForward{in.output(rows, width), in.input(rows * k, width), slots(in), in.input(rows, k, flat_fp32)});
    });
    declare("combine", sizes + ", no weights, in place", [=](Operands& in) {
        const Tensor out = in.input(rows, width);
        return Call(CombineForward{out, in.input(rows * k, width), slots(in), {}, out});
    });
    declare("combine_backward", sizes, [=](Operands& in) {
        return Call(CombineBackward{in.output(rows * k, width), in.output(rows, k, flat_fp32), in.input(rows, width),
                                    in.input(rows * k, width), slots(in), in.input(rows, k, flat_fp32)},
                    sum_of(width));
    });
}

void Cases::balance(const std::vector<int64_t>& lengths, int64_t experts, int64_t k) {
    const int64_t rows = total(lengths);
    const int64_t samples = std::ssize(lengths);
    const std::string sizes = fmt::format("{} in {}, {} of {}", rows, samples, k, experts);
    declare("count_choices", sizes, [=](Operands& in) {
        const Random random = in.random();
        const Values choices = tabulate(rows * k, [&](int64_t i) { return random.bits(i) % experts; });
        return Call(CountChoices{in.output(samples, experts, vector_fp32), in.given(rows, k, indices, choices),
                                 offsets_of(in, lengths)},
                    exact);
    });
    declare("balance_loss", sizes, [=](Operands& in) {
        const Random random = in.random();
        const Values counts =
            tabulate(samples * experts, [&](int64_t i) { return random.bits(i) % 50 + (i % experts == 0); });
        return Call(
            BalanceLoss{in.output(rows, 1, flat_fp32), in.input(rows, experts), in.input(rows, experts, flat_fp32, 2),
                        in.given(samples, experts, vector_fp32, counts), offsets_of(in, lengths), k, 1.5F},
            {.least_typical = static_cast<double>(k)});  // the size of E f and of the loss, which cancel
    });
}

// --- matmul.h and attention.h

namespace {

// Tensor cores cut their running sum short rather than round it, so their errors add up instead of walking.
Tolerance product_of(const Operands& in, int64_t depth) {
    Tolerance tolerance = sum_of(depth);
    if (in.dtype() == DType::bf16) tolerance.fp32_roundings += depth / 4.0;
    return tolerance;
}

}  // namespace

void Cases::linear(int64_t rows, int64_t inputs, int64_t outputs, bool bias, bool fp32_result) {
    const std::string sizes = fmt::format("{} x {} -> {}", rows, inputs, outputs);
    declare("matmul", "y: " + sizes + when(bias, ", bias") + when(fp32_result, ", to fp32"), [=](Operands& in) {
        const Form result = fp32_result ? Form{DType::fp32} : Form{};
        Tolerance tolerance = product_of(in, inputs);
        if (bias) tolerance.bf16_roundings = 2;  // a library may round the product before it adds the bias
        return Call(Matmul{in.output(rows, outputs, result), in.input(rows, inputs), in.input(outputs, inputs, matrix),
                           Product::a_bt, bias ? in.input(outputs, 1, vector, std::sqrt(inputs)) : Tensor()},
                    tolerance);
    });
    declare("matmul", "dx: " + sizes, [=](Operands& in) {
        return Call(
            Matmul{in.output(rows, inputs), in.input(rows, outputs), in.input(outputs, inputs, matrix), Product::a_b},
            product_of(in, outputs));
    });
    declare("matmul", "dw: " + sizes, [=](Operands& in) {
        return Call(Matmul{in.input(outputs, inputs, matrix_fp32), in.input(rows, outputs), in.input(rows, inputs),
                           Product::at_b},
                    product_of(in, rows));
    });
}

void Cases::low_rank(int64_t rows, int64_t rank, int64_t width) {
    const std::string sizes = fmt::format("{} x {}, rank {}", rows, width, rank);
    declare("matmul", "scaled: " + sizes, [=](Operands& in) {
        return Call(
            Matmul{
                in.output(rows, rank), in.input(rows, width), in.input(width, rank, matrix), Product::a_b, {}, 0.75F},
            product_of(in, width));
    });
    declare("matmul", "added: " + sizes, [=](Operands& in) {
        return Call(
            Matmul{
                in.input(rows, width), in.input(rows, rank), in.input(width, rank, matrix), Product::a_bt, {}, 1, true},
            product_of(in, rank + 1));
    });
}

void Cases::grouped_linear(const std::vector<int64_t>& counts, int64_t inputs, int64_t outputs) {
    const int64_t rows = total(counts);
    const int64_t stacked = std::ssize(counts) * outputs;
    const std::string sizes = fmt::format("{} x {} -> {}, {} experts", rows, inputs, outputs, counts.size());
    const auto offsets = [=](Operands& in) {
        std::vector<int64_t> owned = counts;
        owned[0] += in.rows_before();
        return offsets_of(in, owned);
    };
    declare("grouped_matmul", "y: " + sizes, [=](Operands& in) {
        return Call(GroupedMatmul{in.output(rows, outputs), in.input(rows, inputs), in.input(stacked, inputs, matrix),
                                  Product::a_bt, offsets(in)},
                    product_of(in, inputs));
    });
    declare("grouped_matmul", "dx: " + sizes, [=](Operands& in) {
        return Call(GroupedMatmul{in.output(rows, inputs), in.input(rows, outputs), in.input(stacked, inputs, matrix),
                                  Product::a_b, offsets(in)},
                    product_of(in, outputs));
    });
    declare("grouped_matmul", "dw: " + sizes, [=](Operands& in) {
        return Call(GroupedMatmul{in.input(stacked, inputs, matrix_fp32), in.input(rows, outputs),
                                  in.input(rows, inputs), Product::at_b, offsets(in)},
                    product_of(in, *std::max_element(counts.begin(), counts.end())));
    });
}

void Cases::attention(const std::vector<Length>& lengths, Heads heads, bool causal, double mean_score) {
    std::vector<int64_t> queries;
    std::vector<int64_t> keys;
    Sequences facts{.causal = causal};
    for (const Length& length : lengths) {
        queries.push_back(length.queries);
        keys.push_back(length.keys);
        facts.longest = std::max(facts.longest, length.keys);
        facts.pairs += length.queries * length.keys - (causal ? length.queries * (length.queries - 1) / 2 : 0);
    }
    if (treatment.attention == AttentionKernels::cudnn && (keys.empty() || keys != queries)) return;  // never its work
    const int64_t q_rows = total(queries);
    const int64_t k_rows = total(keys);
    const int64_t q_width = heads.query * heads.size;
    const int64_t k_width = heads.key * heads.size;
    const std::string sizes = fmt::format("{} in {}, {}/{} x {}{}{}{}", q_rows, lengths.size(), heads.query, heads.key,
                                          heads.size, when(causal, ", causal"), when(k_rows != q_rows, ", more keys"),
                                          when(mean_score != 0, ", far from 0"));

    // Giving every element of q and k this much moves all scores by mean_score.
    const double shift = std::sqrt(std::abs(mean_score) / std::sqrt(heads.size));
    const auto forward = [=](Operands& in) {
        Sequences sequences = facts;
        sequences.query_offsets = offsets_of(in, queries);
        sequences.key_offsets = keys == queries ? sequences.query_offsets : offsets_of(in, keys);
        return AttentionForward{in.output(q_rows, q_width),
                                in.output(q_rows, heads.query, flat_fp32),
                                in.input(q_rows, q_width, {}, 1, shift),
                                in.input(k_rows, k_width, {}, 1, std::copysign(shift, mean_score)),
                                in.input(k_rows, k_width),
                                sequences};
    };
    // A score's absolute error is its probability's relative one. Tensor cores take p and ds in bf16, and in dq the
    // keys' common part multiplies ds's roundings, though it adds nothing to the result.
    const double fp32_roundings = 256 + 32 * std::abs(mean_score);
    declare("attention", sizes, [=](Operands& in) { return Call(forward(in), {fp32_roundings, 4}); });
    declare("attention_backward", sizes, [=](Operands& in) {
        return Call(AttentionBackward{in.output(q_rows, q_width), in.output(k_rows, k_width),
                                      in.output(k_rows, k_width), in.input(q_rows, q_width), in.prepare(forward(in))},
                    {fp32_roundings * (1 + shift), 8 * (1 + shift)});
    });
}

}  // namespace titanite::bench
