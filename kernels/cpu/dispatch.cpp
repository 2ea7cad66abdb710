// A thread takes whole tokens. Memory bandwidth is the limit.
#include "kernels/dispatch.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/threads.h"

namespace titanite {
namespace {

// Calls body(j, slot) for each of a token's choices that has a slot.
template <class Body>
void for_slots_of(const Slots& slots, int64_t token, const Body& body) {
    for (int64_t j = 0; j < slots.of.columns(); j++) {
        if (const int32_t slot = slots.of.row<int32_t>(token)[j]; slot >= 0) body(j, slot);
    }
}

// The slots lie anywhere, so the processor could not foresee them.
template <class... Tensors>
void prefetch_slots_of(const Slots& slots, int64_t token, const Tensors&... sorted) {
    if (token < slots.of.rows())
        for_slots_of(slots, token, [&](int64_t, int32_t slot) { cpu::prefetch_row(slot, sorted...); });
}

}  // namespace

void SortByExpert::cpu() const {
    const int64_t count = offsets.size() - 1;
    const auto place_of = [&](int64_t choice) {
        const int32_t expert = experts.data<int32_t>()[choice] - first_expert;
        return expert < count ? expert : -1;
    };
    // next[e] is expert e's next free slot. When all are taken it has become the start of expert e + 1.
    int32_t* next = offsets.data<int32_t>() + 1;
    std::fill_n(offsets.data<int32_t>(), offsets.size(), 0);
    for (int64_t choice = 0; choice < experts.size(); choice++) {
        if (place_of(choice) >= 0) next[place_of(choice)]++;
    }
    for (int32_t e = 0, start = 0; e < count; e++) start += std::exchange(next[e], start);
    for (int64_t choice = 0; choice < experts.size(); choice++)
        slots.data<int32_t>()[choice] = place_of(choice) >= 0 ? next[place_of(choice)]++ : -1;
}

void Dispatch::cpu() const {
    with_float_type(x.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(x.rows(), slots.of.columns() * x.columns(), [&](int64_t t) {
            prefetch_slots_of(slots, t + 1, sorted);
            for_slots_of(slots, t,
                         [&](int64_t, int32_t slot) { std::copy_n(x.row<T>(t), x.columns(), sorted.row<T>(slot)); });
        });
    });
}

void Combine::cpu() const {
    const int64_t width = out.columns();
    with_float_type(out.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(out.rows(), slots.of.columns() * width, [&](int64_t t) {
            prefetch_slots_of(slots, t + 1, sorted);
            thread_local cpu::Scratch scratch;
            float* sum = scratch.get(width);
            std::fill_n(sum, width, 0.0F);
            for_slots_of(slots, t, [&](int64_t, int32_t slot) { cpu::add_scaled(sum, sorted.row<T>(slot), 1, width); });
            cpu::convert(out.row<T>(t), sum, width);
        });
    });
}

void ExpertSwiglu::cpu() const {
    const int64_t width = hidden.columns();
    with_float_type(hidden.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(weights.rows(), weights.columns() * 2 * width, [&](int64_t t) {
            prefetch_slots_of(slots, t + 1, gate_up, hidden);
            for_slots_of(slots, t, [&](int64_t j, int32_t slot) {
                const float weight = weights.row<float>(t)[j];
                const T* gate = gate_up.row<T>(slot);
                const T* up = gate + width;
                T* y = hidden.row<T>(slot);
#pragma omp simd
                for (int64_t i = 0; i < width; i++)
                    y[i] = narrow<T>(weight * (widen(gate[i]) * cpu::sigmoid(widen(gate[i])) * widen(up[i])));
            });
        });
    });
}

void ExpertSwigluBackward::cpu() const {
    const int64_t width = dhidden.columns();
    with_float_type(dhidden.dtype(), [&]<class T>(T) {
        cpu::parallel_rows(dweights.rows(), dweights.columns() * 2 * width, [&](int64_t t) {
            prefetch_slots_of(forward.slots, t + 1, forward.gate_up, dhidden, dgate_up);
            thread_local cpu::Scratch scratch;
            float* terms = scratch.get(width);
            std::fill_n(dweights.row<float>(t), dweights.columns(), 0.0F);
            for_slots_of(forward.slots, t, [&](int64_t j, int32_t slot) {
                const float weight = forward.weights.row<float>(t)[j];
                const T* gate = forward.gate_up.row<T>(slot);
                const T* up = gate + width;
                const T* dout = dhidden.row<T>(slot);
                T* y = forward.hidden.row<T>(slot);
                T* dgate = dgate_up.row<T>(slot);
                T* dup = dgate + width;
#pragma omp simd
                for (int64_t i = 0; i < width; i++) {
                    const float g = widen(gate[i]);
                    const float s = cpu::sigmoid(g);
                    const float d = widen(dout[i]);
                    const float unweighted = g * s * widen(up[i]);
                    terms[i] = d * unweighted;
                    dgate[i] = narrow<T>(weight * d * widen(up[i]) * s * (1 + g * (1 - s)));
                    dup[i] = narrow<T>(weight * d * g * s);
                    y[i] = narrow<T>(weight * unweighted);
                }
                dweights.row<float>(t)[j] = cpu::sum(width, [&](int64_t i) { return terms[i]; });
            });
        });
    });
}

}  // namespace titanite
