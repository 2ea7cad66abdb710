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
    Known(DType dtype, int64_t seed, int limit = 4096) : dtype_(dtype), limit_(limit), random_(seed, "collectives") {}

    float operator()(int64_t i) const { return static_cast<float>(random_.bits(i) % limit_); }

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
    int limit_;
    Random random_;
};

// In bf16, whole numbers are exact up to 256, and so the members share that among them.
std::vector<Known> known_of_all(const Group& group, DType dtype) {
    std::vector<Known> all;
    all.reserve(group.size());
    for (int member = 0; member < group.size(); member++) {
        const int limit =
            dtype == DType::bf16 ? 1 + static_cast<int>(Cuts::even(256, group.size())[member].count) : 4096;
        all.emplace_back(dtype, member, limit);
    }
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

// Each message has its own length and numbers, and some are empty.
void check_messages(CollectiveVerdict& at_once, CollectiveVerdict& in_turn, Group& group, const std::vector<int>& peers,
                    int64_t most_rows) {
    Device& device = group.device();
    const int me = group.index();
    const auto rows = [&](int from, int to) { return most_rows * ((from + 2 * to + 1) % 4) / 3; };
    const auto known = [&](int from, int to) { return Known(DType::fp32, int64_t{from} * group.size() + to); };
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const int peer : peers) {
        sends.push_back({peer, known(me, peer).upload(device, rows(me, peer), 1)});
        receives.push_back({peer, device.zeros(DType::fp32, rows(peer, me))});
    }
    group.exchange({"send_recv", reads(), writes(), 0}, sends, receives).wait();
    for (const auto& [peer, tensor] : receives) judge(at_once, device, tensor, tensor.size(), known(peer, me));

    for (const auto& [peer, sent] : sends) {  // as in a pipeline, each alone; the lower member sends first
        const Tensor arrived = device.zeros(DType::fp32, rows(peer, me));
        for (const bool is_send : {me<peer, me> peer})
            (is_send ? group.send(peer, sent) : group.receive(peer, arrived)).wait();
        judge(in_turn, device, arrived, arrived.size(), known(peer, me));
    }
}

}  // namespace

void check_collectives(std::vector<CollectiveVerdict>& verdicts, Group& group, const std::vector<int>& peers,
                       bool quick) {
    if (verdicts.empty()) {
        for (const std::string& name : collective_names()) verdicts.push_back({name});
    }
    Device& device = group.device();
    const int me = group.index();
    const std::vector<Known> floats = known_of_all(group, DType::fp32);
    const std::vector<Known> halves = known_of_all(group, DType::bf16);
    const Known earlier(DType::fp32, group.size() + me);  // what reduce_scatter adds to
    CollectiveVerdict& gathers = verdicts[0];
    CollectiveVerdict& scatters = verdicts[1];
    CollectiveVerdict& reductions = verdicts[2];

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
        Pending second = group.reduce_scatter(shard, upload(floats[me], group.size()), true);
        Pending third = group.all_gather(all_floats, upload(floats[me], 1));
        first.wait();
        judge(gathers, device, all_halves, group.size() * count,
              [&](int64_t i) { return halves[i / count](i % count); });
        third.wait();
        judge(gathers, device, all_floats, group.size() * count,
              [&](int64_t i) { return floats[i / count](i % count); });
        second.wait();
        judge(scatters, device, shard, count, [&](int64_t i) { return earlier(i) + sum_at(floats, me * count + i); });

        const Tensor part = upload(halves[me], 1);
        group.reduce_scatter(part, upload(halves[me], group.size())).wait();
        judge(scatters, device, part, count, [&](int64_t i) { return sum_at(halves, me * count + i); });
        const Tensor sum = upload(floats[me], 1);
        group.all_reduce(sum).wait();
        judge(reductions, device, sum, count, [&](int64_t i) { return sum_at(floats, i); });
        if (count > 1) check_messages(verdicts[3], verdicts[4], group, peers, count);
    }
}

}  // namespace titanite
