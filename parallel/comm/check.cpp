#include "parallel/comm/check.h"

#include <algorithm>

#include "core/random.h"

namespace titanite {
namespace {

struct Size {
    int64_t rows;  // of one member's part
    int64_t columns;

    int64_t count() const { return rows * columns; }
};

// Whole numbers, so that any order of adding them gives the same sum. Those in fp32 have too many digits for bf16, so
// a sum that passes through bf16 shows.
class Known {
public:
    Known(DType dtype, int member) : dtype_(dtype), random_(member, "collectives") {}

    float operator()(int64_t i) const {
        return static_cast<float>(random_.bits(i) % (dtype_ == DType::bf16 ? 256 : 4096));
    }

    Tensor upload(Device& device, int64_t rows, int64_t columns) const {
        Tensor tensor;
        with_float_type(dtype_, [&]<class T>(T) {
            std::vector<T> values(rows * columns);
            for (int64_t i = 0; i < rows * columns; i++) values[i] = narrow<T>((*this)(i));
            tensor = device.upload(values, rows, columns);
        });
        return tensor;
    }

private:
    DType dtype_;
    Random random_;
};

std::vector<Known> known_of_all(const Group& group, DType dtype) {
    std::vector<Known> all;
    all.reserve(group.size());
    for (int member = 0; member < group.size(); member++) all.emplace_back(dtype, member);
    return all;
}

float sum_at(const std::vector<Known>& all, int64_t i) {
    float sum = 0;
    for (const Known& known : all) sum += known(i);
    return sum;
}

void judge(CollectiveVerdict& verdict, Device& device, const Tensor& result, int64_t count,
           const std::function<float(int64_t)>& wanted) {
    verdict.cases++;
    if (result.size() != count && verdict.problem.empty())
        verdict.problem = fmt::format("gave {} elements, not {}", result.size(), count);
    with_float_type(result.dtype(), [&]<class T>(T) {
        const std::vector<T> got = device.download<T>(result);
        for (int64_t i = 0; i < count && verdict.problem.empty(); i++) {
            if (widen(got[i]) == wanted(i)) continue;
            verdict.problem = fmt::format("element {} of {} in {} is {}, not {}", i, count,
                                          result.dtype() == DType::bf16 ? "bf16" : "fp32", widen(got[i]), wanted(i));
        }
    });
}

}  // namespace

std::vector<CollectiveVerdict> check_collectives(Group& group, bool quick) {
    Device& device = group.device();
    const int me = group.index();
    const std::vector<Known> floats = known_of_all(group, DType::fp32);
    const std::vector<Known> halves = known_of_all(group, DType::bf16);
    const Known earlier(DType::fp32, group.size() + me);  // what reduce_scatter adds to
    CollectiveVerdict gathers{"all_gather"};
    CollectiveVerdict scatters{"reduce_scatter"};
    CollectiveVerdict reductions{"all_reduce"};

    std::vector<Size> sizes{{0, 8}, {1, 1}, {37, 3}, {512, 8}};
    if (!quick) sizes.push_back({(5 << 20) / group.size() + 1, 1});
    for (const Size& size : sizes) {
        const int64_t count = size.count();
        const auto upload = [&](const Known& known, int parts) {
            return known.upload(device, parts * size.rows, size.columns);
        };

        // All three are in flight at once, as in a backward pass, and only the group holds their inputs.
        Tensor all_floats;
        Tensor all_halves;
        const Tensor shard = upload(earlier, 1);
        Pending first = group.all_gather(all_halves, upload(halves[me], 1));
        Pending second = group.reduce_scatter(shard, upload(floats[me], group.size()));
        Pending third = group.all_gather(all_floats, upload(floats[me], 1));
        first.wait();
        judge(gathers, device, all_halves, group.size() * count,
              [&](int64_t i) { return halves[i / count](i % count); });
        third.wait();
        judge(gathers, device, all_floats, group.size() * count,
              [&](int64_t i) { return floats[i / count](i % count); });
        second.wait();
        judge(scatters, device, shard, count, [&](int64_t i) { return earlier(i) + sum_at(floats, me * count + i); });
        judge(reductions, device, group.all_reduce(upload(floats[me], 1)), count,
              [&](int64_t i) { return sum_at(floats, i); });
    }
    return {gathers, scatters, reductions};
}

}  // namespace titanite
